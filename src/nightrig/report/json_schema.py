"""Makes the JSON Schema of `run.json` from the values that are written there, and from their docstrings."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from nightrig.values import events, explanation, result
from nightrig.values.base import FORMAT


def run_schema() -> dict[str, Any]:
    """Returns the schema. It allows unknown keys, because a later nightrig may add some to this format."""
    schema = msgspec.json.schema(result.RunResult)
    definitions = schema["$defs"]
    for owner, field, description in _field_docstrings():
        if owner in definitions:
            definitions[owner]["properties"][field]["description"] = description
    run = definitions.pop("RunResult")
    run["properties"]["format"]["const"] = FORMAT
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **run,
        "title": "nightrig: run.json",
        "$defs": definitions,
    }


def _field_docstrings() -> Iterator[tuple[str, str, str]]:
    """Yields the class, name and docstring of each field. Python keeps these only in the source."""
    for module in (result, events, explanation):
        for owner in ast.parse(inspect.getsource(module)).body:
            if isinstance(owner, ast.ClassDef):
                for pair in itertools.pairwise(owner.body):
                    match pair:
                        case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                            yield owner.name, field, " ".join(text.split())
