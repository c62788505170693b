"""From a manifest to an environment through the real solver, with indexes and packages that misbehave."""

import pytest

from gpulock.project import Project
from gpulock.sync.options import SyncOptions
from tests.support.packages import Release, wheel_bytes
from tests.sync.locked import HERE, PYTHON

SECRET = "s3cr3t-token"
HEAD = f'python = "{PYTHON}"\n'


def test_the_python_api_locks_when_it_must(gpulock, index):
    index.add(Release("alpha", "1.0", ["beta"]), Release("beta", "2.0"))
    gpulock.manifest(f'dependencies = ["alpha"]\n{HEAD}{HERE}')
    project, locks = Project.find(gpulock.root), []
    assert project.sync(SyncOptions(dry_run=True)).changed and not gpulock.lock_path.exists()
    outcome = project.sync(on_lock=locks.append)
    assert (outcome.folder, outcome.installed) == (gpulock.root / ".venv", {"alpha": "1.0", "beta": "2.0"})
    assert not project.sync(on_lock=locks.append).changed and len(locks) == 1


def test_a_private_package_never_comes_from_elsewhere_and_its_secret_goes_nowhere(gpulock, index, serve, tmp_path):
    private = serve(auth=("me", SECRET))
    private.add(Release("inner", "1.0", ["public"]))
    index.add(Release("inner", "99"), Release("public", "1.0"))
    indexes = f'[indexes]\nlab = "{private.url_with("me", SECRET)}"\n[packages.inner]\nindex = "lab"\n'
    gpulock.manifest(f'dependencies = ["inner"]\n{HEAD}{HERE}{indexes}')
    private.fail(status=403)
    said = gpulock("lock", "-v", code=1).output
    said += gpulock("sync", "-v").output + gpulock("export", "--format", "pylock").output
    assert gpulock.python("import inner; print(inner.__version__)") == "1.0" and not index.requested("*inner*")
    assert not private.requested("*public*") and not any("authorization" in each.headers for each in index.requests)
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "gpulock.toml"]
    assert SECRET not in said and not [path for path in written if SECRET.encode() in path.read_bytes()]


def test_each_target_follows_its_own_files_metadata_however_old_its_style(gpulock, index):
    for tag, requires in (("manylinux2014_x86_64", "kernels>=1.9.*"), ("win_amd64", "shims>=1.0<2")):
        data = wheel_bytes(Release("engine", "1.0", [requires]), f"py3-none-{tag}")
        index.add_file("engine", f"engine-1.0-py3-none-{tag}.whl", data)
    index.add(Release("engine", "2.0", ["beyond repair!"]), Release("kernels", "1.9.1"))
    index.add(Release("shims", "1.5"), Release("shims", "2.0"))
    targets = '[targets.linux]\nplatform = "linux-x86_64"\n[targets.windows]\nplatform = "windows-x86_64"'
    gpulock.manifest(f'dependencies = ["engine"]\n{HEAD}{targets}')
    locked = Project.find(gpulock.root).lock().lock.targets
    versions = {name: {each.name: each.version for each in target.packages} for name, target in locked.items()}
    assert versions == {"linux": {"engine": "1.0", "kernels": "1.9.1"}, "windows": {"engine": "1.0", "shims": "1.5"}}
    gpulock.manifest(f'dependencies = ["engine>=2"]\n{HEAD}{targets}')
    assert "invalid requirement `beyond repair!`" in gpulock("lock", code=1).stderr


@pytest.mark.parametrize(("name", "limit"), [("gpulock.toml", 1), ("gpulock.lock", 64)])
def test_a_file_past_its_limit_is_refused(gpulock, name, limit):
    gpulock.manifest(HERE)
    with (gpulock.root / name).open("ab") as file:
        file.truncate((limit << 20) + 1)
    assert f"{name}: is larger than the limit of {limit} MiB" in gpulock("sync", code=2).stderr
