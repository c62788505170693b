"""The Chainer story against the real index, by a gpulock that is installed from its own wheel."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nvml import gpu_environment

ROOT = Path(__file__).parents[2]
LAB = """
    dependencies = ["chainer>=7, backend=cuda"]
    exclude-newer = "2026-12-24"
    packages.cupy.without = ["cudnn"]  # slow to unpack
    targets.cluster = { glibc = "2.17", python = "3.8", gpu = "V100", driver = "510.47.03", toolkit = "11.0" }
    targets.desk = { python = "3.11", backend = "cpu" }
    targets.laptop = { platform = "macos-arm64", python = "3.11", backend = "cpu" }
"""

pytestmark = pytest.mark.live


def test_chainer_on_a_v100_cluster(live_gpulock, tmp_path):
    gpulock = live_gpulock
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path / "site", ROOT], check=True
    )
    gpulock.env["PYTHONPATH"] = tmp_path / "site"
    gpulock.manifest(LAB)
    shutil.copy(ROOT / "docs/examples/chainer/train.py", gpulock.root)

    gpulock("lock")
    versions = gpulock.versions("cluster")
    assert (versions["chainer"], versions["cupy-cuda110"]) == ("7.8.1", "7.8.0")
    assert not any(name.startswith("cupy") for name in gpulock.versions("laptop"))

    two_v100s = gpu_environment("V100", "V100", driver="510.47.03")
    assert "cupy-cuda110" in gpulock("sync", "--dry-run", env=two_v100s).output
    assert gpulock("sync", "--target", "cluster").stderr.count("warning:") == 1
    trained = gpulock("run", "python", "train.py").stdout
    assert "on the CPU" in trained
    assert float(trained.split()[-1]) > 0.95


@pytest.mark.parametrize(
    ("requirements", "gpu", "driver", "expected"),
    [
        (["torch", "torchvision"], "RTX 3090", "535.104.05", {"torch": "2.10.0", "torchvision": "0.25.0"}),
        (["jax"], "GTX 1080 Ti", "570.124.06", {"jax-cuda12-plugin": "0.12.1", "nvidia-cudnn-cu12": "9.10.2.21"}),
        (["tensorflow", "torch"], "H100", "580.95.05", {"tensorflow": "2.20.0", "torch": "2.10.0"}),
    ],
)
def test_gpu_stacks(live_gpulock, requirements, gpu, driver, expected):
    live_gpulock.manifest(f"""
        dependencies = {requirements}
        exclude-newer = "2026-12-24"
        vendor-indexes = false
        targets.lab = {{ glibc = "2.35", python = "3.12", gpu = "{gpu}", driver = "{driver}" }}
    """)
    live_gpulock("lock")
    assert expected.items() <= live_gpulock.versions().items()


def test_the_recipes_agree_with_the_wheels_that_they_cover():
    command = [sys.executable, ROOT / "scripts/audit_recipes.py", "chainer", "--series", "1"]
    assert "agree with the index" in subprocess.run(command, capture_output=True, text=True).stdout
