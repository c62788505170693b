"""Libraries that the loader would take from the wrong place."""

from __future__ import annotations

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from gpulock.check.findings import Finding, Status, listing
from gpulock.check.libraries import DRIVER_LIBRARIES
from gpulock.check.loader import Link, Loader

_SEEN, _SURE, _POSSIBLE = "is loaded in place of", "would replace", "may replace"


def second_cuda(
    loader: Loader, links: Iterable[Link], loaded: Collection[str], is_cuda: Callable[[str], bool], status: Status
) -> Iterator[Finding]:
    """A process loads each soname once, so order decides. What the trials `loaded` settles it; else the headers do."""
    routes: dict[str, set[bool]] = defaultdict(set)
    for link in links:
        routes[link.soname].add(link.by_variable)
    folders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for soname, own in sorted((loader.supplied | loader.held).items()):
        other = loader.first_in(loader.variable_folders, soname)
        if not other or not is_cuda(own):
            continue
        if os.path.realpath(other) in loaded:
            verb = _SEEN
        elif os.path.realpath(own) in loaded or soname in loader.preloaded or routes[soname] == {False}:
            continue
        elif routes[soname] or ".so." in soname:  # with no route, it is opened by name or not at all
            verb = _SURE if routes[soname] == {True} else _POSSIBLE
        else:
            continue
        if not _same(own, other):
            folders[os.path.dirname(other)][verb].append(soname)
    for folder, sonames in folders.items():
        verb = next(each for each in (_SEEN, _SURE, _POSSIBLE) if each in sonames)
        said = verb.replace("is ", "are ") if len(sonames[verb]) > 1 else verb
        message = f"LD_LIBRARY_PATH has {folder}, whose {listing(sonames[verb])} {said} the environment's own"
        remedy = "take that folder out of LD_LIBRARY_PATH, or unload the module that adds it"
        yield Finding(Status.WARNING if verb == _POSSIBLE else status, "libraries.shadowed", message, remedy)


def driver_library(loader: Loader) -> Iterator[Finding]:
    """For a machine with an NVIDIA GPU. NVML, which found the GPU, is another library than the one that drives it."""
    soname = DRIVER_LIBRARIES[0]
    if not (path := loader.find(soname)):
        message = f"there is a GPU, but the driver's {soname} is not found"
        remedy = "install the whole driver; give a container NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        yield Finding(Status.FAILED, "libraries.driver", message, remedy)
    elif "stubs" in Path(os.path.realpath(path)).parts or "stubs" in Path(path).parts:
        message = f"{path} is the toolkit's stub, which is only for linking, and it hides the driver"
        yield Finding(Status.FAILED, "libraries.driver", message, f"take {os.path.dirname(path)} off the library path")


def _same(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second) or filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False
