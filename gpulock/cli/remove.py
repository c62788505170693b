"""`gpulock remove`: take requirements out of the manifest, the lockfile and the environment."""

from __future__ import annotations

import argparse
from pathlib import Path

from gpulock.cli.add import add_editing_options, chosen_group, lock_and_save, sync_if_present
from gpulock.cli.terminal import Terminal
from gpulock.manifest.edit import ManifestEditor
from gpulock.manifest.read import find_manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME")
    add_editing_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    editor = ManifestEditor(find_manifest(Path.cwd()))
    names = list(dict.fromkeys(args.names))
    for name in names:
        editor.remove_dependency(name, chosen_group(args))
    project = lock_and_save(editor, f"Removed {', '.join(names)} from {editor.path.name}", terminal)
    sync_if_present(project, args, terminal)
    return 0
