"""The command line. Each command is a module with `add_arguments(parser)` and `run(args, terminal)`."""

from __future__ import annotations

import sys


def main() -> int:
    arguments = sys.argv[1:]
    if "sync" in arguments or "run" in arguments:
        from gpulock.cli.idle import answer_at_once

        if (status := answer_at_once(arguments)) is not None:
            return status
    from gpulock.cli.dispatch import dispatch

    return dispatch(arguments)
