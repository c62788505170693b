"""Environments to plant faults in, and the report's findings by code."""

import io
import os
import sys
import venv
import zipfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from gpulock.check.findings import CheckOptions
from gpulock.project import check_environment
from tests.support.binaries import compile_library
from tests.support.nvml import gpu_environment
from tests.support.packages import wheel_bytes

EXTENSION = f"_core.cpython-3{sys.version_info.minor}-test.so"  # named like a module, but never imported


class Foreign:
    """A plain virtualenv into which wheels are unzipped, later ones over earlier ones, as pip and uv do."""

    def __init__(self, gpulock):
        self.gpulock = gpulock
        self.root = gpulock.root / "env"
        venv.create(self.root, symlinks=os.name != "nt")
        [self.site] = self.root.rglob("site-packages")

    def install(self, *releases):
        for release in releases:
            zipfile.ZipFile(io.BytesIO(wheel_bytes(release))).extractall(self.site)

    def check(self, *arguments, **options):
        return check(self.gpulock, "--python", self.root, *arguments, **options)

    def problems(self, **options):
        """In this process, which is quicker, on a machine with no GPU. The warnings and failures, by code."""
        report = check_environment(str(self.root), CheckOptions(**options))
        return {each.code: each for each in report.findings if each.status.value in ("warning", "failed")}


class Checked:
    def __init__(self, result):
        self.result, self.report = result, result.json()
        assert self.report["passed"] == (result.code == 0)

    def codes(self, *statuses):
        return {each["code"] for each in self.report["findings"] if each["status"] in statuses}

    def text(self, code):
        """All that the findings with this code say."""
        found = [each for each in self.report["findings"] if each["code"] == code]
        assert found, self.result.stdout
        return "\n".join(line for each in found for line in (each["message"], *each["details"], each["remedy"] or ""))


def check(gpulock, *arguments, code=0, env=None):
    return Checked(gpulock("check", "--json", *arguments, code=code, env=env))


def with_gpu(folder, *gpus, **options):
    """Variables for a machine with these GPUs, and with a file that passes for the driver's library."""
    environment = gpu_environment(*gpus, **options)
    (folder / "driver").mkdir(exist_ok=True)
    (folder / "driver/libcuda.so.1").write_bytes(library("libcuda.so.1"))
    return environment | {"LD_LIBRARY_PATH": f"{environment['LD_LIBRARY_PATH']}:{folder / 'driver'}"}


@cache
def library(soname, *flags, needs=(), code="int answer(void) { return 42; }", version=None):
    """A real library's bytes. `version` labels its symbols; `needs` are sonames, or pairs of soname and version."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        for each in needs:
            needed, needed_version = (each, None) if isinstance(each, str) else each
            (folder / needed).write_bytes(library(needed, version=needed_version))
            flags += ("-Wl,--no-as-needed", folder / needed)
            code = "int answer(void); int ask(void) { return answer(); }"
        if version:
            (folder / "versions").write_text(f"{version} {{ global: *; }};")
            flags += (f"-Wl,--version-script={folder / 'versions'}",)
        return compile_library(folder / soname, code, *flags).read_bytes()
