"""The command line. Each command is a module with `add_arguments(parser)` and `run(args, terminal)`."""

from __future__ import annotations

import sys


def main() -> int:
    from gpulock.cli.dispatch import dispatch

    return dispatch(sys.argv[1:])
