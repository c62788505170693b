"""Which GPUs a binary's device code serves."""

from __future__ import annotations

import re
from functools import cache
from typing import Literal

from gpulock.documents import InvalidValue
from gpulock.frozen import frozen
from gpulock.hardware.gpus import INTEGRATED
from gpulock.hardware.tables import Numbers, numbers

_ORIN = (8, 7)
_THOR = {(10, 1), (11, 0)}  # one device, renumbered in CUDA 13


@frozen
class DeviceCode:
    """Targets are written `8.6`, `9.0a` (that capability only) or `10.0f` (its family)."""

    cubin: tuple[str, ...] = ()
    ptx: tuple[str, ...] = ()

    def route(self, capability: Numbers, cuda: Numbers = ()) -> Literal["cubin", "ptx"] | None:
        """How the GPU is served, if at all. PTX also needs a driver as new as the toolkit, `cuda`."""
        if not capability:  # an AMD GPU
            return None
        if _any_cubin_serves(self.cubin, capability, cuda):
            return "cubin"
        return "ptx" if any(_ptx_serves(target, capability) for target in self.ptx) else None

    def __str__(self) -> str:
        names = [f"sm_{target.replace('.', '')}" for target in self.cubin]
        return ", ".join(names + [f"PTX {target}" for target in self.ptx]) or "no GPU"


def parse_code_target(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,2}\.[0-9][af]?", text):
        raise InvalidValue(f"`{text}` is not a capability such as 8.6, 9.0a or 10.0f")
    return text


@cache
def _any_cubin_serves(targets: tuple[str, ...], capability: Numbers, cuda: Numbers) -> bool:
    return any(_cubin_serves(target, capability, cuda) for target in targets)


def _cubin_serves(target: str, capability: Numbers, cuda: Numbers) -> bool:
    built = numbers(target)
    if built == capability or {built, capability} == _THOR:
        return True
    if target.endswith("a") or built in INTEGRATED:
        return False
    if capability in INTEGRATED and not (capability == _ORIN and cuda >= (13, 2)):
        return False
    return built[0] == capability[0] and built <= capability


def _ptx_serves(target: str, capability: Numbers) -> bool:
    return _cubin_serves(target, capability, ()) if target[-1] in "af" else numbers(target) <= capability
