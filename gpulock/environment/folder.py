"""An environment's folder: whose it is, what it was last synced to, and the right to change it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from gpulock.environment import names
from gpulock.environment.transaction import recover
from gpulock.errors import GpulockError
from gpulock.frozen import frozen
from gpulock.progress import Reporter
from gpulock.store.disk import explain_disk_errors
from gpulock.store.locks import exclusive

MOVE_HINT = "GPULOCK_VENV puts the environment in another folder"
_LITTER = {"lost+found", ".DS_Store"}  # in a folder that is otherwise empty


@frozen
class State:
    target: str
    groups: list[str]
    python: str  # with its patch release
    root: str  # where the environment was made: its scripts hold this path
    modules: list[str]
    runtime: str  # a digest of what decides its native libraries; empty if it has none
    lacked_toolkit: bool  # they were sought on a machine without the toolkit that should hold them

    @property
    def minor_version(self) -> str:
        return self.python.rpartition(".")[0]

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()


def read_state(root: Path) -> State | None:
    """None if the folder holds no environment of gpulock's, or its notes are damaged."""
    try:
        values = json.loads((root / names.STATE).read_bytes())
        texts = {key: str(values[key]) for key in ("target", "python", "root", "runtime")}
        groups, modules = (list(map(str, values[key])) for key in ("groups", "modules"))
        return State(groups=groups, modules=modules, lacked_toolkit=bool(values["lacked_toolkit"]), **texts)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def replace_note(root: Path, name: str, content: bytes) -> None:
    """Write one of gpulock's own files in one step. Call it while holding the environment."""
    (root / names.WORK).mkdir(exist_ok=True)
    (root / names.WORK / "note").write_bytes(content)
    (root / names.WORK / "note").replace(root / name)


def check_ours(root: Path) -> None:
    """Only an empty folder, or a virtualenv with gpulock's marker, is ever written to or deleted from."""
    if not root.exists():
        return
    if not root.is_dir():
        raise GpulockError(f"{root} is not a folder", hints=[f"move it away; or {MOVE_HINT}"])
    entries = set(os.listdir(root)) - _LITTER
    marked = names.MARKER in entries and not (root / names.MARKER).is_symlink()
    if not entries or (marked and (entries == {names.MARKER} or names.SETTINGS in entries)):
        return
    if marked and ((root / names.WORK).exists() or (root / names.SETTINGS).exists()):  # a sync is or was under way
        return
    what = "an environment that gpulock did not make" if names.SETTINGS in entries else "not an environment"
    raise GpulockError(f"{root} is {what}, so it is left alone", hints=[f"move or delete it; or {MOVE_HINT}"])


@contextmanager
def held(root: Path, reporter: Reporter) -> Iterator[None]:
    """Claim the folder and wait for other syncs. Whatever is left unfinished, before or within, is undone."""
    check_ours(root)
    with explain_disk_errors(root, MOVE_HINT):
        # If the folder is a link, as to scratch space, its other end may have been purged.
        Path(os.path.realpath(root), names.MARKER).mkdir(parents=True, exist_ok=True)
        with exclusive(root / names.LOCK, reporter):
            recover(root)
            check_ours(root)
            try:
                yield
            finally:
                recover(root)
