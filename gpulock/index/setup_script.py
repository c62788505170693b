"""The `setup_requires` of a setup.py, where they are written out. The script is parsed and never run."""

from __future__ import annotations

import ast
import warnings

_FILE_NAME = "<setup script>"


def written_setup_requires(script: bytes) -> list[str]:
    """From `setup(setup_requires=X)`, where X is a literal, or a name that is given one once, at the top level."""
    if b"setup_requires" not in script:
        return []
    warnings.filterwarnings("ignore", module=_FILE_NAME)  # its bad escapes are for its author
    try:
        module = ast.parse(script, _FILE_NAME)
        keywords = (node for node in ast.walk(module) if isinstance(node, ast.keyword))
        given = (each.value for each in keywords if each.arg == "setup_requires")
        value = ast.literal_eval(_assigned(next(given), module))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, StopIteration):
        return []
    lines = value.splitlines() if isinstance(value, str) else value if isinstance(value, list | tuple) else ()
    return [line.strip() for line in lines if isinstance(line, str)]


def _assigned(value: ast.expr, module: ast.Module) -> ast.expr:
    if not isinstance(value, ast.Name):
        return value
    names = (node for node in ast.walk(module) if isinstance(node, ast.Name) and node.id == value.id)
    stores = [node for node in names if isinstance(node.ctx, ast.Store)]
    return next((each.value for each in module.body if isinstance(each, ast.Assign) and each.targets == stores), value)
