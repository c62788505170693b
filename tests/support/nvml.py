"""Environments in which a child process finds GPUs, through the real pynvml and a stand-in for NVIDIA's library."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from gpulock.hardware.cuda import cuda_of_driver
from gpulock.hardware.gpus import parse_gpu
from gpulock.hardware.tables import dotted

SOURCE = Path(__file__).parents[2] / "fixtures/nvml/nvml.c"
NOT_LOADED, VERSION_MISMATCH = 9, 18


def gpu_environment(*gpus, driver="535.104.05"):
    """Variables to add for a machine with these GPUs, as in `gpu_environment("V100", "V100", driver="510.47.03")`."""
    major, minor = cuda_of_driver(driver)
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [_library_folder(), os.environ.get("LD_LIBRARY_PATH")])),
        "STANDIN_GPUS": ";".join(f"{dotted(gpu.capability)} {gpu.name}" for gpu in map(parse_gpu, gpus)),
        "STANDIN_DRIVER": driver,
        "STANDIN_CUDA": str(major * 1000 + minor * 10),
    }


def broken_driver_environment(code=VERSION_MISMATCH):
    return gpu_environment() | {"STANDIN_INIT": str(code)}


@cache
def _library_folder():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in for NVML needs Linux and a C compiler")
    folder = tempfile.mkdtemp(prefix="gpulock-nvml-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    name = "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", Path(folder, name), SOURCE], check=True)
    return folder
