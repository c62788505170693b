"""Real sources, compiled for one GPU with supplied toolchains. Each takes many minutes."""

import shutil

import pytest

from gpulock.binaries.fatbin import read_fatbin
from tests.support.bare import HEADER, run_with_stand_in_driver
from tests.support.binaries import needs_elf
from tests.support.command import Gpulock

pytestmark = [pytest.mark.long, needs_elf]
TARGET = '[targets.desk]\ngpu = "RTX 2070"\npython = "3.11"\n'
_HOURS = 3600


def build(project, dependencies, holder, settings=""):
    """`holder` is a glob for the libraries that must have the GPU's code, and no other's."""
    project.manifest(f"{HEADER}dependencies = {dependencies}\n{TARGET}{settings}")
    project("sync", "--target", "desk", timeout=3 * _HOURS)
    if holder:
        assert {read_fatbin(path).code.cubin for path in (project.root / ".venv").rglob(holder)} == {("7.5",)}


def test_dynet(live_gpulock, tmp_path):
    build(live_gpulock, ["dynet"], "libdynet.so")
    second = Gpulock(tmp_path / "second", live_gpulock.cache, live_gpulock.env["GPULOCK_INDEX_URL"])
    shutil.copy(live_gpulock.root / "gpulock.toml", second.root)
    assert "Building" not in second("sync", "--target", "desk").stderr
    shutil.rmtree(second.cache)
    code = "import dynet; print(dynet.HAVE_CUDA, (dynet.scalarInput(6) * dynet.scalarInput(7)).value())"
    assert second.python(code) == "True 42.0"


def test_cupy(live_gpulock):
    build(live_gpulock, ["cupy>=14"], "thrust.*.so", '[packages.cupy]\nbuild = "source"')
    code = """if True:
        import cupy, cupy.cuda.cub, cupy.cuda.thrust, cupy.cuda.cufft, cupy.cuda.cusolver, cupy.cuda.cublas
        print(cupy.cuda.nvrtc.getVersion()[0])
    """
    assert run_with_stand_in_driver(live_gpulock, code, "*.cpython-311*.so").stdout.strip() == "13"


def test_torch_spline_conv(live_gpulock):
    build(live_gpulock, ["torch-spline-conv"], "_basis_cuda.so")
    shutil.rmtree(live_gpulock.cache)
    code = """if True:
        import torch, torch_spline_conv
        arguments = torch.tensor([[0.25]]), torch.tensor([5]), torch.tensor([1], dtype=torch.uint8)
        print(torch_spline_conv.spline_basis(*arguments, 1)[1].tolist())
        try:
            torch_spline_conv.spline_basis(*arguments, 9)
        except RuntimeError as error:  # thrown by the extension's own libstdc++, and caught by torch's
            print("not implemented" in str(error))
    """
    assert live_gpulock.python(code).splitlines() == ["[[1, 2]]", "True"]


def test_causal_conv1d(live_gpulock):
    build(live_gpulock, ["causal-conv1d"], "causal_conv1d_cuda*.so")
    shutil.rmtree(live_gpulock.cache)
    assert live_gpulock.python("import torch, causal_conv1d_cuda as c; print(callable(c.causal_conv1d_fwd))") == "True"


def test_deepspeed(live_gpulock):
    build(live_gpulock, ["deepspeed"], "fused_adam_op*.so")
    shutil.rmtree(live_gpulock.cache)
    code = """if True:
        import torch, deepspeed.git_version_info as built, deepspeed.ops.adam.fused_adam_op
        print(built.accelerator_name, bool(built.installed_ops["fused_adam"]))
    """
    assert live_gpulock.python(code).endswith("cuda True")


def test_pycuda(live_gpulock):
    build(live_gpulock, ["pycuda"], None)
    code = "import pycuda.driver; print(pycuda.driver.get_version()[0])"
    assert run_with_stand_in_driver(live_gpulock, code, "_driver*.so").stdout.strip() == "12"
