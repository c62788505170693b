"""Addresses in other tools' files: what is secret in them, and how to show them."""

from __future__ import annotations

import re

# Greedy, since people leave `@` and `/` in passwords unescaped; but a git URL's `@ref` follows a path.
_USER = re.compile(r"(?i)(https?://)(?:[^/\s]*|[^/\s:@]+:(?!\d+/)[^\s@]*)@")
_PASSWORD = re.compile(r"(://[^/\s:@]*):[^/\s]*@")
_SECRET_QUERY = re.compile(r"(?i)\?[^\s#]*?(?:token|key|secret|sig|auth|passw|credential)[^\s#]*")
_CONDA_TOKEN = re.compile(r"/t/[\w-]{16,}(?=/)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def without_secrets(text: str) -> str:
    """The text with no password or token in any URL. An ssh user name is no secret, and stays."""
    text = _PASSWORD.sub(r"\1@", _USER.sub(r"\1", text))
    return _CONDA_TOKEN.sub("", _SECRET_QUERY.sub("", text))


def shown(text: str) -> str:
    """One line that is safe to print, or to put in a comment."""
    return _CONTROL.sub("?", " ".join(without_secrets(text).split()))
