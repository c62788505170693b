import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from installer.sources import WheelFile

from gpulock.binaries.elf import read_elf
from gpulock.build.failures import BuildFailed
from gpulock.lockfile.model import RUNTIME, NativeSet
from tests.support.binaries import CUBIN, PTX, compile_library, fatbin_container, fatbin_entry, needs_elf, section_code

pytestmark = needs_elf


def compiled(workshop, commands, code, **build):
    script = f"import subprocess; subprocess.check_call({commands!r}, shell=True)"
    sources = {"outer.c": code, "inner.c": "int inner(void) { return 41; }"}
    return workshop.builder().wheel(workshop.source(script, sdist_files=sources, **build))


def test_a_library_left_outside_the_wheel_is_bundled_and_found_with_the_cache_gone(workshop, tmp_path):
    commands = """set -e
        cc -shared -fPIC inner.c -Wl,-soname,libinner.so.1 -o $PREFIX/lib/libinner.so
        cc -shared -fPIC -march=native outer.c -L$PREFIX/lib -linner -o wheel/demo/outer.so \
            -Wl,-rpath,$PWD:"'$PREFIX/lib'":$SITE/../../../lib:$SITE/framework/lib:/opt/site/lib
    """
    code = (
        "int inner(void);\n#ifdef __AVX__\n#error built for this CPU\n#endif\nint outer(void) { return inner() + 1; }"
    )
    build = {"env": {"PREFIX": "{env}", "SITE": "{site}"}, "bundle": ("lib/libinner*",), "links": ("inner",)}
    wheel = compiled(workshop, commands, code, **build)
    with WheelFile.open(wheel) as opened:
        opened.validate_record()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    shutil.rmtree(workshop.cache.root)
    outer = tmp_path / "site/demo/outer.so"
    assert read_elf(outer).run_path == ("$ORIGIN/../demo.libs", "$ORIGIN/../framework/lib", "/opt/site/lib")
    call = f"import ctypes; print(ctypes.CDLL({str(outer)!r}).outer())"
    assert subprocess.check_output([sys.executable, "-c", call], text=True) == "42\n"


def test_a_promised_library_is_compiled_against_where_the_lock_supplies_it(workshop, tmp_path):
    compile_library(tmp_path / RUNTIME / "lib/libcudnn.so.8")
    (tmp_path / RUNTIME / "include").mkdir()
    (tmp_path / RUNTIME / "include/cudnn.h").write_text("int answer(void);")
    workshop.target.native[RUNTIME] = NativeSet(("cudnn",), ())
    commands = "cc -shared -fPIC outer.c -lcudnn -o wheel/demo/outer.so"
    wheel = compiled(workshop, commands, "#include <cudnn.h>\nint outer(void) { return answer(); }", links=("cudnn",))
    with zipfile.ZipFile(wheel) as archive:
        assert "libcudnn.so.8" in read_elf(Path(archive.extract("demo/outer.so", tmp_path))).needed


def with_gpu_code(workshop, section, **build):
    code = section_code(section) if section else "int nothing;"
    return compiled(workshop, "cc -shared -fPIC outer.c -o wheel/demo/outer.so", code, **build)


def test_cubins_and_ptx_both_serve(workshop):
    section = fatbin_container(fatbin_entry(CUBIN, 70), fatbin_entry(PTX, 80))
    assert with_gpu_code(workshop, section, gpu_code=("sm_75", "sm_120")).exists()
    assert not workshop.reports.warnings


def test_unreadable_gpu_code_is_unknown_and_not_a_failure(workshop):
    assert with_gpu_code(workshop, b"a future format", gpu_code=("sm_70",)).exists()
    assert workshop.reports.warnings == ["can't tell whether demo 1.0 was built with code for sm_70"]


@pytest.mark.parametrize(
    ("section", "build", "message"),
    [
        (b"", {"gpu_code": ("sm_70",)}, "for the CPU alone, and the target needs sm_70"),
        (fatbin_container(fatbin_entry(CUBIN, 75)), {"gpu_code": ("sm_70", "sm_75")}, "only for sm_75.* needs sm_70$"),
        (b"", {"links": ("cudnn",)}, "without cudnn, which the lock promises"),
        (b"", {"bundle": ("lib/libabsent.so",)}, "left no `lib/libabsent.so` to bundle"),
    ],
    ids=["cpu", "architecture", "links", "bundle"],
)
def test_a_wheel_that_lacks_what_is_promised_is_a_failure(workshop, section, build, message):
    with pytest.raises(BuildFailed, match=message):
        with_gpu_code(workshop, section, **build)
    assert not list(workshop.cache.root.glob("built-v1/*"))
