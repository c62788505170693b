from dataclasses import replace

import pytest

from tests.bench.__main__ import generate
from tests.bench.timing import compare
from tests.bench.wheelhouse import served
from tests.bench.work import Work


@pytest.mark.system
def test_the_benchmark_does_the_work_that_it_times(index, tmp_path):
    work = Work(tmp_path / "work", generate(index, 10), index=index.url)
    with served(work.wheels, work.gather_wheels()) as url:
        index.close()
        ours = replace(work.syncs(cached=False, url=url)[0], name="ours")
        figures = compare([ours], runs=1)["ours"]
    assert len(list(work.folder.glob("gpulock-env/lib/*/site-packages/*.dist-info"))) == 10
    assert figures.seconds > 0 and 10**7 < figures.peak_bytes < 10**9
