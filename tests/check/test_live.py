"""Real packages from the real index."""

import os

import pytest

from gpulock.probe.system import find_mpi
from tests.check.environments import check
from tests.support.binaries import needs_elf
from tests.support.toolkits import write_program

pytestmark = needs_elf
HEADER = 'exclude-newer = "2026-12-24"\nvendor-indexes = false\n'


@pytest.fixture(autouse=True)
def with_bytecode(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each rank compiles Chainer afresh


def accuracies(checked):
    words = checked.text("test.passed").partition("accuracy ")[2].split()
    return float(words[0]), float(words[5])


@pytest.mark.live
def test_chainermn_trains_on_four_ranks_until_mpi_is_broken(live_gpulock):
    for version in ("7.8.1", "7.2.0"):
        live_gpulock.manifest(f'{HEADER}dependencies = ["chainer[mn]=={version}"]')
        assert "warning" not in live_gpulock("sync", timeout=600).stderr
        checked = check(live_gpulock, "--test", "--hashes")
        assert f"chainer {version}, ChainerMN: 4 ranks on MPICH" in checked.text("test.passed")
        first, last = accuracies(checked)
        assert first < 0.5 < 0.9 < last
        assert not checked.codes("warning")

    # Another MPI's launcher starts the processes, and tells them nothing that they understand.
    venv = live_gpulock.root / ".venv"
    (venv / "bin/mpiexec").unlink()
    write_program(venv / "bin/mpiexec", 'ranks=$2; shift 2; for _ in $(seq "$ranks"); do "$@" & done; wait')
    assert "mpiexec started 4 ranks, and each sees 1" in check(live_gpulock, "--test", code=1).text("test.failed")

    for library in venv.glob("lib/libmpi*"):
        library.unlink()
    checked = check(live_gpulock, "--test", code=1)
    assert "mpich" in checked.text("files.missing")
    assert "ChainerMN: fails to import" in checked.text("test.failed")


@pytest.mark.long
def test_chainermn_trains_on_the_machines_own_mpi(live_gpulock):
    if not (mpi := find_mpi(os.environ)):
        pytest.skip("there is no mpicc and mpiexec on PATH")
    target = f'[targets.site]\npython = "3.11"\nprovides = {{ mpi = "{mpi}" }}'
    live_gpulock.manifest(f'{HEADER}dependencies = ["chainer[mn]"]\n{target}\n[packages.mpi4py]\nenv.CFLAGS = "-O0"')
    assert "Building mpi4py" in live_gpulock("sync", timeout=1800).stderr
    assert "mpich" not in live_gpulock.versions()
    assert "ChainerMN: 4 ranks" in check(live_gpulock, "--test").text("test.passed")


@pytest.mark.long
@pytest.mark.parametrize(
    ("python", "names"),
    [("3.11", ["jax", "tensorflow", "onnxruntime", "xgboost", "faiss"]), ("3.8", ["mxnet", "dynet"])],
)
def test_the_bundled_smoke_tests_pass_on_the_cpu(live_gpulock, python, names):
    live_gpulock.manifest(f'{HEADER}python = "{python}"\nbackend = "cpu"\ndependencies = {names}')
    live_gpulock("sync", timeout=1800)
    checked = check(live_gpulock)
    assert checked.text("smoke.passed").count("computes on the CPU") == len(names)
    assert not checked.codes("warning")


@pytest.mark.long
def test_a_cuda_torch_raises_no_false_alarm(live_gpulock):
    target = '[targets.cluster]\ngpu = "H100"\ndriver = "595"\npython = "3.11"'
    live_gpulock.manifest(f'{HEADER}dependencies = ["torch", "torchvision"]\n{target}')
    live_gpulock("sync", "--target", "cluster", timeout=1800)
    checked = check(live_gpulock)
    assert checked.codes("ok") >= {"libraries.found", "gpu-code.serves", "smoke.passed"}
    assert not checked.codes("warning")
