"""`check --python`, on environments that pip or uv might have left. The packages are tiny namesakes."""

import pytest

from tests.check.environments import library, with_gpu
from tests.support.binaries import needs_elf
from tests.support.packages import Release

NO_CUPY = """
class cuda:
    available = False
    _resolution_error = ImportError("No module named 'cupy.util'")
"""


def cupy(name, version):
    return Release(name, version, files={"cupy/__init__.py": f"# {name}\n"})


def cudnn(major):
    held = library("libcudnn.so.9", version=f"CUDA_{major}")
    return Release(f"nvidia-cudnn-cu{major}", "9.10", files={"nvidia/cudnn/lib/libcudnn.so.9": held})


def test_chainer_with_cupy_11(foreign):
    foreign.install(Release("chainer", "7.7.0", files={"chainer/__init__.py": NO_CUPY}), cupy("cupy-cuda11x", "11.6.0"))
    checked = foreign.check(code=1)
    assert "chainer 7.7.0 needs cupy>=7.7,<8, and cupy-cuda11x 11.6.0 is installed" in checked.text("packages.conflict")
    assert "caused by ImportError: No module named 'cupy.util'" in checked.text("smoke.failed")
    assert checked.report["lock-instead"] == ["chainer"]
    assert "gpulock add chainer" in checked.result.stderr


def test_two_cupys(foreign):
    foreign.install(cupy("cupy-cuda12x", "13.6.0"), cupy("cupy-cuda11x", "13.6.0"))
    checked = foreign.check(code=1)
    assert "cupy-cuda11x 13.6.0 and cupy-cuda12x 13.6.0 overwrite each other" in checked.text("packages.overlap")
    assert "those on disk are from cupy-cuda11x" in checked.text("packages.overlap")
    assert checked.report["lock-instead"] == ["cupy"]


@needs_elf
def test_two_cudnns_and_what_is_left_when_one_is_uninstalled(foreign):
    foreign.install(cudnn(12), cudnn(13))
    overlap = foreign.problems()["packages.overlap"]
    assert overlap.status.value == "failed"
    assert "nvidia/cudnn/lib/libcudnn.so.9; those on disk are from nvidia-cudnn-cu13" in overlap.message
    (foreign.site / "nvidia_cudnn_cu13-9.10.dist-info").rename(foreign.root / "removed")
    (foreign.site / "nvidia/cudnn/lib/libcudnn.so.9").unlink()
    assert foreign.problems()["files.missing"].packages == ("nvidia-cudnn-cu12",)


def test_files_that_packages_agree_on_are_no_overlap(foreign):
    foreign.install(*(Release(name, "1", files={"space/__init__.py": "", "README": name}) for name in ("one", "two")))
    assert not foreign.problems(hashes=True)


@pytest.mark.parametrize("version", ["2.12.0", "2.9.0+cu130"])
def test_a_cuda_13_torch_on_a_535_driver(foreign, tmp_path, version):
    foreign.install(Release("torch", version, ["nvidia-cublas"]), Release("nvidia-cublas", "13.1"))
    checked = foreign.check(code=1, env=with_gpu(tmp_path, "A100", driver="535.104.05"))
    assert checked.text("machine.driver").splitlines() == [
        f"torch {version} is built for CUDA 13.0, which needs driver 580, and the driver is 535.104.05",
        "lock a build for CUDA 12, or have the driver updated",
    ]
    assert checked.report["lock-instead"] == ["torch"]


def test_a_target_stands_in_for_the_gpu_on_a_login_node(foreign):
    foreign.install(Release("torch", "2.12.0"))
    foreign.gpulock.manifest('[targets.cluster]\ngpu = "V100"\ndriver = "535"')
    assert "has no code for V100 (sm_70)" in foreign.check("--target", "cluster", code=1).text("machine.gpu")


def test_a_cpu_build_beside_a_gpu_is_pointed_out(foreign, tmp_path):
    foreign.install(Release("onnxruntime", "1.20.0"))
    checked = foreign.check(code=None, env=with_gpu(tmp_path, "A100"))
    assert "GPU support is in onnxruntime-gpu" in checked.text("packages.cpu-only")


def test_declared_requirements_and_leftover_metadata(foreign):
    requires = ["base>=2", "absent", "never; python_version < '3'"]
    foreign.install(Release("top", "1", requires), Release("base", "1"), Release("old", "1"), Release("old", "2"))
    problems = foreign.problems()
    assert problems["packages.conflict"].message == "top 1 needs base>=2, and base 1 is installed"
    assert problems["packages.missing"].message == "top 1 needs absent, which is not installed"
    assert problems["packages.twice"].message == "old is installed as both 1 and 2"


def test_conda_s_lists_of_files_are_not_believed(foreign):
    foreign.install(Release("tool", "1", files={"tool.py": "", "script": ""}))
    (foreign.site / "script").unlink()
    assert "files.missing" in foreign.problems()
    (foreign.site / "tool-1.dist-info/INSTALLER").write_text("conda\n")
    assert not foreign.problems(hashes=True)


def test_damaged_metadata_is_survived(foreign):
    foreign.install(Release("odd", "1"))
    (foreign.site / "odd-1.dist-info/METADATA").write_bytes(b"\xff\0")
    (foreign.site / "odd-1.dist-info/RECORD").write_text('odd/__init__.py,nonsense,\n"\n../../../../../../../..,,\n')
    (foreign.site / "nameless.egg-info").write_text("")
    (foreign.site / ".dist-info").mkdir()
    assert not foreign.problems(hashes=True)


def test_what_is_no_python_is_refused_clearly(gpulock, tmp_path):
    assert "check --python PATH" in gpulock("check", code=None).stderr
    assert "there is no Python there" in gpulock("check", "--python", tmp_path / "nowhere", code=2).stderr
    assert "does not start" in gpulock("check", "--python", gpulock.write("notes.txt", ""), code=1).stderr
    (tmp_path / "python").symlink_to(tmp_path / "gone")
    assert "which is gone" in gpulock("check", "--python", tmp_path / "python", code=1).stderr
