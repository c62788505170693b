"""How many compilers can run at once without the machine, or a batch job's allowance, running out of memory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpulock.probe.commands import text_of

_BYTES_PER_JOB = 1 << 30
_BYTES_PER_CUDA_JOB = 4 << 30
_MOST_JOBS = 32  # login nodes are shared


def parallel_jobs(compiles_cuda: bool, root: Path = Path("/")) -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    per_job = _BYTES_PER_CUDA_JOB if compiles_cuda else _BYTES_PER_JOB
    limits = [_MOST_JOBS, len(allowed)]
    if free := re.search(r"MemAvailable: *([0-9]+) kB", _read(root / "proc/meminfo")):
        limits.append(int(free[1]) * 1024 // per_job)
    for group in _control_groups(root):
        if (memory := _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).isdigit():
            limits.append(int(memory) // per_job)
        if quota := re.fullmatch(r"([0-9]+) ([1-9][0-9]*)", _read(group / "cpu.max")):
            limits.append(int(quota[1]) // int(quota[2]))
    return max(1, min(limits))


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, since Slurm sets the limit on the job and not on the task."""
    for controller, name in re.findall(r"^[0-9]+:(memory|):/(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE):
        for group in (Path(name), *Path(name).parents):
            yield root / "sys/fs/cgroup" / controller / group


def _read(path: Path) -> str:
    return text_of(path).strip()
