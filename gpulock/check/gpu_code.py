"""Whether the fat binaries in an environment hold code for a GPU. What is compiled at run time is invisible here."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpulock.binaries.fatbin import Fatbin, read_fatbin
from gpulock.check.findings import Finding, Status, listing, or_else
from gpulock.check.knowledge import Known, is_optional
from gpulock.hardware import cuda as toolkits
from gpulock.hardware.gpus import Gpu
from gpulock.hardware.machine import Machine
from gpulock.hardware.tables import Numbers, at_least, dotted
from gpulock.progress import count
from gpulock.solve import fitness


def gpu_code(known: Sequence[Known], machine: Machine, remedy: str) -> list[Finding]:
    findings: list[Finding] = []
    holders = 0
    for each in (each for each in known if each.uses_gpu):
        read = {path: read_fatbin(Path(path)) for path in each.package.libraries}
        if libraries := {path: fatbin for path, fatbin in read.items() if fatbin and fatbin.containers}:
            holders += 1
            findings += (found for gpu in machine.gpus for found in _verdict(each, libraries, gpu, machine, remedy))
        if unknown := [each.package.shown(path) for path, fatbin in read.items() if not fatbin and _is_marked(path)]:
            message = f"the GPU code of {each} can't be read, in {listing(unknown, 3)}"
            findings.append(Finding(Status.UNVERIFIED, "gpu-code.unknown", message, packages=(each.name,)))
    if not holders:
        return findings
    message = f"the GPU code in {count(holders, 'package')} serves {listing(machine.gpus)}"
    return or_else(findings, Finding(Status.OK, "gpu-code.serves", message))


def _verdict(
    known: Known, libraries: Mapping[str, Fatbin], gpu: Gpu, machine: Machine, remedy: str
) -> Iterator[Finding]:
    """A package stands or falls with its largest body of code. Other libraries are often for one generation."""
    package, cuda, names = known.package, known.subject.cuda, (known.name,)
    served = {path: fatbin.containers_serving(gpu.capability, cuda) for path, fatbin in libraries.items()}
    required = [path for path in libraries if not is_optional(known.book, package, path)]
    if required:
        path = max(required, key=lambda path: (len(libraries[path].containers), served[path]))
    else:
        path = max(libraries, key=lambda path: served[path] / len(libraries[path].containers))
    fatbin, file = libraries[path], package.shown(path)
    total = len(fatbin.containers)
    if not served[path]:
        status = Status.WARNING if any(served.values()) else Status.FAILED
        if known.is_cuda_library and not (required and status is Status.FAILED and _is_news(known, fatbin, gpu)):
            status = Status.NOTE
        message = f"{known} has no code for {gpu}: {file} is for {fatbin.code}"
        yield Finding(status, "gpu-code.none", message, remedy, names)
    elif known.is_cuda_library:
        return  # NVIDIA's libraries keep each generation's kernels apart, and compile their PTX themselves
    elif fatbin.code.route(gpu.capability, cuda) == "ptx":
        yield _by_ptx(known, fatbin, gpu, machine, remedy)
    elif served[path] < total:
        vouched = (code := fitness.known_code(known.subject, known.rules)) and code.route(gpu.capability, cuda)
        message = f"{known} has code for {gpu} in {served[path]} of the {total} parts of {file}"
        advice = "the rest may be meant for other GPUs; only running your own work on that GPU tells"
        yield Finding(Status.NOTE if vouched else Status.UNVERIFIED, "gpu-code.partial", message, advice, names)


def _is_news(known: Known, fatbin: Fatbin, gpu: Gpu) -> bool:
    """A lone target is nvcc's default, in a library that keeps its kernels elsewhere. A rule's verdict is reported."""
    return len(fatbin.code.cubin) > 1 and not fitness.gpu_fit(known.subject, known.rules, gpu).problem


def _by_ptx(known: Known, fatbin: Fatbin, gpu: Gpu, machine: Machine, remedy: str) -> Finding:
    message = f"{known} reaches {gpu} only through PTX"
    cuda, have = _toolkit_of(fatbin.ptx_isa), machine.driver_version
    if cuda and have and not at_least(have, need := toolkits.full_driver(cuda, machine.system)):
        message += f" from CUDA {dotted(cuda)}, which needs driver {need}, and the driver is {have}"
        return Finding(Status.FAILED, "gpu-code.ptx", message, f"have the driver updated, or {remedy}", (known.name,))
    advice = "the driver compiles it at first use; raise CUDA_CACHE_MAXSIZE so that this happens once"
    return Finding(Status.WARNING, "gpu-code.ptx", f"{message}, so its first start is slow", advice, (known.name,))


def _toolkit_of(ptx_isa: Numbers) -> Numbers:
    """PTX 7.x came with CUDA 11.x, 8.x with 12.x and 9.x with 13.x. Where they part, this errs on the old side."""
    return (ptx_isa[0] + 4, ptx_isa[1]) if ptx_isa >= (7, 0) else ()


def _is_marked(path: str) -> bool:
    """Whether an unreadable file names a section of GPU code near either end, where section tables lie."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            head = file.read(1 << 16)
            file.seek(max(0, os.path.getsize(path) - (1 << 16)))
            return b".nv_fatb" in head + file.read(1 << 16)
    except OSError:
        return False
