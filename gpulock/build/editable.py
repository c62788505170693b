"""An editable wheel from an ordinary one, for backends older than PEP 660, such as every setuptools before 2022."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from gpulock.binaries.libraries import is_library
from gpulock.build.finish import repack, unpack
from gpulock.build.keys import is_by_product
from gpulock.store.paths import inside


def point_at_source(wheel: Path, source: Path, tree: Path) -> None:
    """As `setup.py develop` did: a .pth file stands for the modules, and extensions are put among them."""
    names = unpack(wheel, tree, always=True)
    root = _import_root(source, [name for name in names if name.endswith(".py")])
    kept = []
    for name in names:
        top, _, below = name.partition("/")
        if top.endswith((".dist-info", ".data")) or not (root / top).exists():
            kept.append(name)
        elif below and is_library(Path(name).name):
            placed = inside(root, name)
            placed.parent.mkdir(parents=True, exist_ok=True)
            placed.unlink(missing_ok=True)  # a running program may have it mapped
            shutil.copy(tree / name, placed)
    pointer = f"__editable__.{wheel.name.partition('-')[0]}.pth"
    path = os.path.abspath(root)  # Python reads the file in the locale's encoding, which may be any
    line = path if path.isascii() else f"import sys; sys.path.append({path!a})"
    (tree / pointer).write_text(f"{line}\n", encoding="ascii")
    repack(tree, [pointer, *kept], wheel)


def _import_root(source: Path, modules: list[str]) -> Path:
    """The source itself, or the folder in it, such as src, that holds the most of the wheel's modules."""
    below = sorted(path for path in source.iterdir() if path.is_dir() and not is_by_product(path, source))
    return max([source, *below], key=lambda folder: sum((folder / module).is_file() for module in modules))
