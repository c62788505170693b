"""The user's requirement lines: PEP 508, with an optional `, backend=NAME`."""

from __future__ import annotations

import re

from packaging.requirements import InvalidRequirement, Requirement

from gpulock.documents import InvalidValue
from gpulock.errors import did_you_mean
from gpulock.hardware.machine import BACKENDS
from gpulock.manifest.model import MAIN_GROUP, Dependency

_BACKEND_SUFFIX = re.compile(r"\s*,\s*backend\s*=\s*[\"']?(\w*)[\"']?\s*$", re.IGNORECASE)


def without_credentials(text: str) -> str:
    """The text with the password or token of each URL in it removed. An ssh user name is no secret, and stays."""
    return re.sub(r"(?i)(https?://)[^/\s]*@", r"\1", text)


def parse_requirement(text: str) -> Requirement:
    try:
        return Requirement(text.strip())
    except InvalidRequirement as error:
        problem = str(error).splitlines()[0]
        hint = 'write a name and a range, as in "numpy>=1.26", or "name @ URL" or "name @ ./folder"'
        shown = without_credentials(text)
        raise InvalidValue(f"`{shown}` is not a requirement: {problem[0].lower()}{problem[1:]}", hint) from error


def parse_dependency(text: str, group: str = MAIN_GROUP) -> Dependency:
    backend = None
    if suffix := _BACKEND_SUFFIX.search(text):
        text, backend = text[: suffix.start()], suffix[1].lower()
        if backend not in BACKENDS:
            raise InvalidValue(
                f"backend `{backend}` is not one of {', '.join(BACKENDS)}", *did_you_mean(backend, BACKENDS)
            )
    return Dependency(parse_requirement(text), backend, group)
