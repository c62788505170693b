"""Changing an environment all at once or not at all.

New files are first written to `work/new`. The change itself is then only renames, out to `work/old` and in from
`work/new`, which are listed in a journal beforehand. While the journal exists the change can be undone, by this
process after an error or by the next one after a kill. Deleting the journal makes it final.
"""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Collection, Iterator
from pathlib import Path

from gpulock.documents import write_text
from gpulock.environment.names import WORK
from gpulock.errors import GpulockError
from gpulock.store.disk import remove_tree
from gpulock.store.paths import inside

STAGED = f"{WORK}/new"
JOURNAL = f"{WORK}/journal.json"
_OLD = f"{WORK}/old"
_BYTECODE = "__pycache__"


def commit(root: Path, files: Collection[str], trees: Collection[str], kept_folders: Collection[str]) -> None:
    """Remove `files`, with the folders that this empties, and `trees`; then move in all that is staged."""
    leaving = _Removal(root, files, trees, kept_folders).paths()
    arriving = list(_arrivals(root, "", leaving))
    # Other tools must never see a package's metadata without its files.
    journal = {
        "out": sorted(leaving, key=lambda path: not _is_metadata(path)),
        "in": sorted(arriving, key=_is_metadata),
    }
    (root / _OLD).mkdir(exist_ok=True)
    # Flushing it flushes the names of all that is staged, which is worth the wait only if something could be lost.
    write_text(root / JOURNAL, json.dumps(journal), flush=bool(leaving))
    for number, path in enumerate(journal["out"]):
        os.rename(root / path, root / _OLD / str(number))
    for path in journal["in"]:
        os.rename(root / STAGED / path, root / path)
    (root / JOURNAL).unlink()


def recover(root: Path) -> None:
    """Undo any change that was not made final, and clear the work folder. Safe to interrupt and repeat."""
    if (root / JOURNAL).exists():
        leaving, arriving = _read_journal(root)
        for path in reversed(arriving):
            if not os.path.lexists(staged := inside(root / STAGED, path)) and os.path.lexists(root / path):
                staged.parent.mkdir(parents=True, exist_ok=True)
                os.rename(inside(root, path), staged)
        for number, path in reversed(list(enumerate(leaving))):
            if os.path.lexists(old := root / _OLD / str(number)):
                os.rename(old, inside(root, path))
        (root / JOURNAL).unlink()
    remove_tree(root / WORK)


def _read_journal(root: Path) -> tuple[list[str], list[str]]:
    try:
        journal = json.loads((root / JOURNAL).read_bytes())
        return list(map(str, journal["out"])), list(map(str, journal["in"]))
    except (ValueError, KeyError, TypeError) as error:
        raise GpulockError(f"{root / JOURNAL} is damaged", hints=[f"delete {root} and sync again"]) from error


def _is_metadata(path: str) -> bool:
    return ".dist-info" in path


def _arrivals(root: Path, folder: str, leaving: set[str]) -> Iterator[str]:
    """Staged entries to move: a whole folder where there is none to merge with. Adds what is replaced to `leaving`."""
    with os.scandir(root / STAGED / folder) as entries:
        for entry in entries:
            path = posixpath.join(folder, entry.name)
            if path in leaving or not os.path.lexists(present := root / path):
                yield path
            elif entry.is_dir(follow_symlinks=False) and present.is_dir() and not present.is_symlink():
                yield from _arrivals(root, path, leaving)
            elif present.is_dir() and not (present.is_symlink() and entry.is_symlink()):
                kind = "link to a folder" if present.is_symlink() else "folder"
                raise GpulockError(f"{present} is a {kind} that stands in a package's way", hints=["move it away"])
            else:
                leaving.add(path)
                yield path


class _Removal:
    """Finds the fewest paths whose removal takes away the given ones. Links to folders are never entered."""

    def __init__(self, root: Path, files: Collection[str], trees: Collection[str], kept: Collection[str]) -> None:
        self._root, self._files, self._trees, self._kept = root, files, trees, kept
        self._above: set[str] = set()
        for path in (*files, *trees):
            while (path := path.rpartition("/")[0]) and path not in self._above:
                self._above.add(path)

    def paths(self) -> set[str]:
        return set(self._within("")[0])

    def _within(self, folder: str) -> tuple[list[str], bool]:
        """What leaves the folder, and whether that is all that it holds."""
        leaving, emptied = [], True
        with os.scandir(self._root / folder) as entries:
            is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        prefix = f"{folder}/" if folder else ""
        for name in is_folder:
            path = prefix + name
            if path in self._trees or (path in self._files and not is_folder[name]):
                leaving.append(path)
            elif is_folder[name] and name != _BYTECODE:
                below, whole = self._within(path) if path in self._above else ([], False)
                leaving += [path] if whole else below
                emptied &= whole
            elif not is_folder[name]:
                emptied = False
        if is_folder.get(_BYTECODE):
            leaving += self._bytecode(prefix)
        return leaving, emptied and folder not in self._kept

    def _bytecode(self, prefix: str) -> list[str]:
        names = os.listdir(self._root / prefix / _BYTECODE)
        stale = [name for name in names if f"{prefix}{name.partition('.')[0]}.py" in self._files]
        return [prefix + _BYTECODE] if stale == names else [f"{prefix}{_BYTECODE}/{name}" for name in stale]
