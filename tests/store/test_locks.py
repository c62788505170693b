import subprocess
import sys

import pytest

from tests.sync.locked import faults

HOLD = """
import sys
from pathlib import Path
from gpulock.cli.terminal import Terminal
from gpulock.store.locks import exclusive
with exclusive(Path(sys.argv[1]), Terminal()):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("refuse", ["", "fcntl.flock:ENOSYS"])
def test_a_waiter_names_the_holder_and_outlives_it(gpulock, tmp_path, refuse):
    def start():
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = gpulock.environment(faults(refuse=refuse))
        return subprocess.Popen([sys.executable, "-c", HOLD, tmp_path / "lock"], env=environment, text=True, **pipes)

    with start() as holder:
        assert holder.stdout.readline() == "held\n"
        with start() as waiter:
            assert f"Waiting for process {holder.pid} on" in waiter.stderr.readline()
            holder.kill()
            holder.wait()
            assert waiter.communicate(timeout=60)[0] == "held\n"
