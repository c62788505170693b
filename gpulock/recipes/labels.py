"""What a name or a local version label says about a build, for packages that no recipe describes."""

from __future__ import annotations

import re
from functools import lru_cache

from gpulock.hardware.tables import Numbers

_CUDA = re.compile(r"(?:^|[-.]|(?<=\d))cu(?:da)?(\d{2,3})(x?)(?!\d)")
_ROCM = re.compile(r"(?:^|[-.])rocm(?![a-z])")
_CPU = re.compile(r"(?:^|[-.]|(?<=\d))cpu(?:$|[-.])")
_FIRST_TWO_DIGIT_MINOR = 60  # cu92 is 9.2, and cu12 is CUDA 12


@lru_cache(maxsize=4096)
def cuda_in(label: str) -> Numbers:
    """(12, 6) for `cu126`, (9, 2) for `cuda92`, (12,) for `cu12` or `cuda12x`; empty if it names no CUDA."""
    if not (match := _CUDA.search(label)):
        return ()
    number = int(match[1])
    return (number,) if match[2] or number < _FIRST_TWO_DIGIT_MINOR else divmod(number, 10)


def names_rocm(label: str) -> bool:
    return "rocm" in label and bool(_ROCM.search(label))


def names_cpu(label: str) -> bool:
    return "cpu" in label and bool(_CPU.search(label))
