"""A machine with nothing but a driver, for tests of what gpulock supplies."""

import re
import shutil
import subprocess

from tests.support.binaries import compile_library

HEADER = 'exclude-newer = "2026-12-24"\nvendor-indexes = false\n'
_NO_DEVICE = 100


def hide_tools(project, folder):
    """The command then sees no nvcc, no compiler and no other Python."""
    names = ("PYENV_ROOT", "CONDA_PREFIX", "CONDA_EXE", "MAMBA_ROOT_PREFIX", "UV_PYTHON_INSTALL_DIR", "XDG_DATA_HOME")
    project.env |= dict.fromkeys((*names, "CUDA_HOME", "CUDA_PATH")) | {
        "PATH": folder / "none",
        "HOME": folder / "home",
    }
    return project


def run_with_stand_in_driver(project, code, libraries=None, **variables):
    """Plain Python, with the cache gone and a libcuda.so.1 that has what `libraries` import and finds no GPU."""
    shutil.rmtree(project.cache)
    symbols = {b"cuInit", b"cuDriverGetVersion"}
    for library in (project.root / ".venv").rglob(libraries) if libraries else ():
        symbols.update(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", library.read_bytes()))
    functions = "".join(f"int {name.decode()}(void) {{ return {_NO_DEVICE}; }}\n" for name in sorted(symbols))
    driver = compile_library(project.root / "driver/libcuda.so.1", functions)
    command = [project.root / ".venv/bin/python", "-c", code]
    variables["LD_LIBRARY_PATH"] = str(driver.parent)
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
