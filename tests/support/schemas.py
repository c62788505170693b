"""The JSON Schemas in schema/."""

import json
from functools import cache
from pathlib import Path

import tomli
from jsonschema import Draft202012Validator

FOLDER = Path(__file__).parents[2] / "schema"


@cache
def schema(name):
    return json.loads((FOLDER / f"{name}.schema.json").read_text(encoding="utf-8"))


def validate(name, toml_text):
    document = json.loads(json.dumps(tomli.loads(toml_text), default=str))  # as editors do, with dates as text
    Draft202012Validator(schema(name)).validate(document)
