import os
from datetime import datetime, timezone

import pytest


@pytest.mark.live
def test_the_real_index(connect, cache):
    client = connect(exclude_newer=datetime(2026, 12, 25, tzinfo=timezone.utc))

    def find(project, name):
        return next(file for file in client.files("default", project) if file.name == name)

    torch = find("torch", "torch-2.10.0-cp311-cp311-win_amd64.whl")
    assert "sympy" in [requirement.name for requirement in client.metadata(torch).requires]
    assert client.locked(torch).size > 100_000_000
    assert not cache.archive(torch.sha256).exists()
    chainer = client.metadata(find("chainer", "chainer-7.8.1.tar.gz"))
    assert chainer.origin == "egg-info" and "numpy" in [requirement.name for requirement in chainer.requires]
    six = client.locked(find("six", "six-1.16.0-py2.py3-none-any.whl"))
    assert os.path.getsize(client.download(six)) == six.size
