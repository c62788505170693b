"""What gpulock supplies from the real indexes, on a machine that shows it no nvcc, no compiler and no other Python."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpulock.binaries.elf import read_elf
from gpulock.binaries.fatbin import read_fatbin
from tests.support.binaries import compile_library, needs_elf

pytestmark = needs_elf
HEADER = 'exclude-newer = "2026-12-24"\nvendor-indexes = false\n'
V100 = '[targets.gpu]\ngpu = "V100"\ndriver = "510.47.03"\n'
SAXPY_RECIPE = """
[[rule]]
when = { kind = "source", backend = "cuda" }
cuda = ["13", "12"]
build = { env = { CUDAARCHS = "{gpus:XY}" }, gpu-code = true }
why = "It compiles one kernel with nvcc."
"""


@pytest.fixture
def bare(live_gpulock, tmp_path):
    hidden = dict.fromkeys(("PYENV_ROOT", "CONDA_PREFIX", "CONDA_EXE", "MAMBA_ROOT_PREFIX", "UV_PYTHON_INSTALL_DIR"))
    live_gpulock.env |= hidden | {"PATH": tmp_path / "nothing", "HOME": tmp_path / "home", "XDG_DATA_HOME": None}
    return live_gpulock


def run_with_stand_in_driver(project, code, libraries):
    """Plain Python, with the cache gone and a libcuda.so.1 that has what `libraries` import and finds no GPU."""
    shutil.rmtree(project.cache)
    symbols = {b"cuInit", b"cuDriverGetVersion"}
    for library in (project.root / ".venv").rglob(libraries) if libraries else ():
        symbols.update(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", library.read_bytes()))
    functions = "".join(f"int {name.decode()}(void) {{ return 100; }}\n" for name in sorted(symbols))
    driver = compile_library(project.root / "driver/libcuda.so.1", functions)
    command = [project.root / ".venv/bin/python", "-c", code]
    done = subprocess.run(command, env={"LD_LIBRARY_PATH": str(driver.parent)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.live
@pytest.mark.parametrize(
    ("gpu", "driver", "nvcc", "cubin"), [("V100", "575", 12, "7.0"), ("sm_120", "580", 13, "12.0")]
)
def test_a_supplied_toolchain_compiles_a_kernel(bare, gpu, driver, nvcc, cubin):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/sdists/saxpy", bare.root / "source")
    bare.write("recipes/saxpy.toml", SAXPY_RECIPE)
    target = f'[targets.gpu]\ngpu = "{gpu}"\ndriver = "{driver}"\npython = "3.{sys.version_info.minor}"'
    bare.manifest(f'{HEADER}dependencies = ["saxpy @ ./source"]\nrecipes = ["recipes"]\n{target}')
    bare("sync", "--target", "gpu", timeout=900)
    shutil.rmtree(bare.cache)
    [library] = (bare.root / ".venv").rglob("_kernel*.so")
    assert read_fatbin(library).code.cubin == (cubin,)
    assert not [folder for folder in read_elf(library).run_path if str(bare.cache) in folder]
    assert re.fullmatch(rf"nvcc {nvcc}\.\d+", bare.python("import saxpy; print(saxpy.compiled_with())"))


@pytest.mark.live
def test_a_missing_python_is_supplied(bare):
    bare.manifest(f'{HEADER}dependencies = ["six"]\npython = "3.8"')
    assert "Installed Python 3.8." in bare("sync").stderr
    shutil.rmtree(bare.cache)
    code = "import six, ssl, sqlite3, ctypes, sysconfig as s; print(s.get_python_version(), s.get_config_var('prefix'))"
    version, prefix = bare.python(code).split(" ", 1)
    assert version == "3.8"
    assert Path(prefix, "bin/python").exists()


@pytest.mark.parametrize(
    "cudnn", [pytest.param(False, marks=pytest.mark.live), pytest.param(True, marks=pytest.mark.long)]
)
def test_chainer_finds_cuda_with_nothing_but_a_driver(bare, cudnn):
    without = "" if cudnn else '[packages.cupy]\nwithout = ["cudnn"]'
    bare.manifest(f'{HEADER}dependencies = ["chainer>=7"]\n{V100}{without}')
    bare("sync", "--target", "gpu", timeout=1800)
    code = "from chainer.backends import cuda; print(cuda.available, cuda.cudnn_enabled)"
    assert run_with_stand_in_driver(bare, code, "*.cpython-38*.so").stdout.split() == ["True", str(cudnn)]


@pytest.mark.long
def test_tensorflow_loads_every_library_that_it_looks_for(bare):
    bare.manifest(f'{HEADER}dependencies = ["tensorflow==2.7.*"]\n{V100}')
    bare("sync", "--target", "gpu", timeout=1800)
    sonames = (
        "cudart.so.11.0 cublas.so.11 cublasLt.so.11 cufft.so.10 curand.so.10 cusolver.so.11 cusparse.so.11 cudnn.so.8"
    )
    code = f"import tensorflow, ctypes; [ctypes.CDLL('lib' + name) for name in {sonames.split()}]"
    assert "Could not load dynamic library" not in run_with_stand_in_driver(bare, code, None).stderr
