"""`gpulock probe`: what this machine is."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from gpulock.cli.terminal import Terminal, format_table
from gpulock.hardware.gpus import Gpu
from gpulock.hardware.machine import machine_table
from gpulock.probe.interpreters import Interpreter, installed_interpreters
from gpulock.probe.machine import Probe, probe_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    probe, interpreters = probe_machine(), installed_interpreters()
    if args.json:
        terminal.out_json(_as_json(probe, interpreters))
    else:
        terminal.out(format_table(list(_rows(probe, interpreters))))
    if probe.gpu_problem:
        terminal.warn(probe.gpu_problem)
    return 0


def _as_json(probe: Probe, interpreters: list[Interpreter]) -> dict[str, object]:
    return {
        "machine": machine_table(probe.machine),
        "gpus": [{"name": gpu.name, "arch": gpu.arch, "memory": gpu.memory or None} for gpu in probe.devices],
        "gpu-problem": probe.gpu_problem,
        "interpreters": [{"version": each.version, "path": str(each.path)} for each in interpreters],
        "notes": list(probe.notes),
    }


def _rows(probe: Probe, interpreters: list[Interpreter]) -> Iterator[tuple[str, str]]:
    machine = probe.machine
    yield "platform", machine.platform
    yield from ((key, value) for key, value in (("glibc", machine.glibc), ("macos", machine.macos)) if value)
    for device in probe.devices:
        yield (
            "gpu",
            f"{Gpu(device.name, device.arch)}" + (f", {device.memory / 2**30:.0f} GiB" if device.memory else ""),
        )
    if not probe.devices:
        yield "gpu", "none"
    if machine.driver:
        yield "driver", machine.driver + (f" (CUDA {machine.driver_cuda})" if machine.driver_cuda else "")
    yield "toolkit", machine.toolkit or "none"
    yield from machine.provides.items()
    yield "compiler", machine.compiler or "none"
    yield from (("python", f"{each.version:8} {each.path}") for each in interpreters)
    yield from (("note", note) for note in probe.notes)
