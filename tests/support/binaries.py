"""Small real shared libraries, and fat binaries made of headers alone."""

import struct
import subprocess
import sys

import pytest

needs_elf = pytest.mark.skipif(sys.platform != "linux", reason="compiles and loads ELF libraries")
PTX, CUBIN = 1, 2


def compile_library(path, code="int answer(void) { return 42; }", *flags, soname=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{soname or path.name}", "-o", path, "-x", "c", "-", "-x", "none"]
    subprocess.run([*command, *flags], input=code, text=True, check=True)
    return path


def fatbin_entry(kind, architecture, *, flags=0, version=(1, 8), payload=b"payload!"):
    header = struct.pack("<HHIQ8xHHI8xQ", kind, 0x101, 64, len(payload), version[1], version[0], architecture, flags)
    return header.ljust(64, b"\0") + payload


def fatbin_container(*entries):
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, sum(map(len, entries))) + b"".join(entries)


def section_code(content, section=".nv_fatbin"):
    """C that puts these bytes in a section."""
    numbers = ",".join(map(str, content))
    return f'__attribute__((used, section("{section}"))) const char in_{section[3:]}[] = {{{numbers}}};\n'
