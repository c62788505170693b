"""Runs the guide's commands, and expects each line of output that the guide shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nvml import gpu_environment

GUIDE = (Path(__file__).parents[1] / "docs/guide.md").read_text(encoding="utf-8")


@pytest.mark.live
def test_the_guide(live_gpulock, tmp_path):
    node = shlex.join(f"{name}={value}" for name, value in gpu_environment("V100").items())
    srun = live_gpulock.write("../bin/srun", f'#!/bin/sh\nshift\nexec env {node} "$@"\n')
    srun.chmod(0o755)
    path = os.pathsep.join([str(srun.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    author = {f"GIT_{who}_{key}": "lab@example.org" for who in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    environment = live_gpulock.environment({"PATH": path, "CUDA_VISIBLE_DEVICES": None, **author})
    subprocess.run(["git", "init", "-q"], cwd=live_gpulock.root, check=True)

    steps = "".join(re.findall(r"```console\n(.*?)```", GUIDE, re.DOTALL)).split("$ ")[1:]
    for command, *shown in map(str.splitlines, steps):
        done = subprocess.run(
            command, shell=True, cwd=live_gpulock.root, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        printed = [line.split() for line in (done.stdout + done.stderr).splitlines()]
        assert all(line.split() in printed for line in shown), f"{command}\n{done.stdout}{done.stderr}"
        if command.startswith("gpulock init"):
            live_gpulock.manifest(f'exclude-newer = "2026-12-24"\n{live_gpulock.read("gpulock.toml")}')
    assert len(steps) > 10
