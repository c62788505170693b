"""Shared libraries by their file names."""

from __future__ import annotations

import re

_SHARED_OBJECT = re.compile(r"(?:lib)?(.+?)(?:-[0-9a-f]{8})?\.so((?:\.[0-9]+)*)")
_DLL = re.compile(r"(.+?)(?:64)?((?:_[0-9]+)*)\.(?:dll|pyd)", re.IGNORECASE)
_CUDA = re.compile(
    r"cu(dart|blas|dnn|fft|file|pti|rand|solver|sparse|tensor)|nv(JitLink|jpeg|rtc|shmem|ToolsExt|vm)|nccl|npp"
)


def is_library(file_name: str) -> bool:
    return bool(_SHARED_OBJECT.fullmatch(file_name) or _DLL.fullmatch(file_name))


def library_of(file_name: str) -> str:
    """`cublas` for libcublas.so.11 and for cublas64_11.dll."""
    match = _SHARED_OBJECT.fullmatch(file_name) or _DLL.fullmatch(file_name)
    return match[1] if match else file_name


def is_part_of_cuda(library: str) -> bool:
    """For a name as `library_of` gives it. The driver's own libraries are not."""
    return bool(_CUDA.match(library))
