"""The command line. Each command is a module with `add_arguments(parser)` and `run(args, terminal)`."""

from __future__ import annotations

import gc
import sys


def main() -> int:
    arguments = sys.argv[1:]
    if "sync" in arguments or "run" in arguments:
        from gpulock.cli.idle import answer_at_once

        if (status := answer_at_once(arguments)) is not None:
            return status
    gc.set_threshold(1_000_000)  # a command makes many objects that live to its end, and few cycles
    from gpulock.cli.dispatch import dispatch

    status = dispatch(arguments)
    gc.freeze()  # or Python would go through them all once more as it exits
    return status
