"""Finding Visual Studio, in folders laid out like it. tests/build/test_windows.py has a whole build, under Wine."""

import os

import pytest

from gpulock.build.failures import BuildFailed
from gpulock.build.msvc import choose_msvc
from tests.support.toolkits import write_program

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-ins are shell scripts")


def install(root, *toolsets):
    for toolset in toolsets:
        (root / "VC/Tools/MSVC" / toolset).mkdir(parents=True)
    return write_program(root / "VC/Auxiliary/Build/vcvarsall.bat", "")


@pytest.fixture
def environ(tmp_path):
    """2015 and 2022 in their usual places, and 2019 where only vswhere knows it."""
    write_program(tmp_path / "x86/Microsoft Visual Studio 14.0/VC/vcvarsall.bat", "")
    install(tmp_path / "x64/Microsoft Visual Studio/2022/Community", "14.38.33130", "14.44.35207")
    install(tmp_path / "elsewhere", "14.29.30133")
    write_program(tmp_path / "x86/Microsoft Visual Studio/Installer/vswhere.exe", f"echo {tmp_path / 'elsewhere'}")
    return {"PROGRAMFILES": str(tmp_path / "x64"), "PROGRAMFILES(X86)": str(tmp_path / "x86")}


@pytest.mark.parametrize(
    ("wanted", "toolkit", "name", "toolset"),
    [
        (None, (), "msvc-19.44", "v143"),
        (None, (12, 1), "msvc-19.38", "v143"),
        (None, (11, 0), "msvc-19.29", "v142"),
        (None, (10, 0), "msvc-19.00", "v140"),
        ("msvc-19.29", (12, 6), "msvc-19.29", "v142"),
        ("msvc-19.16", (12, 6), "msvc-19.44", "v143"),
    ],
)
def test_the_targets_compiler_is_taken_or_else_the_newest_that_nvcc_accepts(environ, wanted, toolkit, name, toolset):
    found = choose_msvc(wanted, toolkit, environ, "demo")
    assert (found.name, found.platform_toolset) == (name, toolset)


def test_only_a_cuda_build_must_have_one(environ):
    assert choose_msvc(None, (), {}, "demo") is None
    with pytest.raises(BuildFailed, match=r"nvcc 10\.0 accepts") as raised:
        choose_msvc(None, (10, 0), {"PROGRAMFILES": environ["PROGRAMFILES"]}, "demo")
    assert "msvc-19.44, which it refuses" in raised.value.details[0]
    assert "older MSVC toolset" in raised.value.hints[0]


def test_a_prompt_that_sets_nothing_up_is_an_error(environ, tmp_path):
    environ["COMSPEC"] = str(write_program(tmp_path / "cmd", r"printf 'n\0o\0'"))
    with pytest.raises(BuildFailed, match=r"did not set up msvc-19\.44") as raised:
        choose_msvc(None, (), environ, "demo").environment(environ)
    assert raised.value.details == ("no",)
