"""Makes JSON Schemas for editors from the same types that the YAML loader reads."""

from typing import Any

from msgspec import inspect

from nightrig.values.base import FORMAT
from nightrig.values.baseline import Baseline
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.job import Matrix
from nightrig.values.rules import Rules
from nightrig.values.suite import Suite

Schema = dict[str, Any]

FILES = {
    "matrix": Matrix,
    "suite": Suite,
    "device": Device,
    "nightrig": Host,
    "baseline": Baseline,
    "triage": Rules,
}


def schema_of(name: str) -> Schema:
    schema = _schema(inspect.type_info(FILES[name]))
    schema["properties"]["format"] = {"const": FORMAT}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"nightrig: {name}",
        **schema,
        "patternProperties": {"^x-": {"description": "Free for anchors."}},
    }


def _field_schema(field: inspect.Field) -> Schema:
    """Returns the field's schema, with its default unless that is empty or has fields of its own."""
    schema, default = _schema(field.type), field.default
    if isinstance(default, str | int | float | tuple) and default not in ("", ()):
        schema["default"] = list(default) if isinstance(default, tuple) else default
    return schema


def _schema(kind: inspect.Type) -> Schema:
    match kind:
        case inspect.Metadata():
            with_unit = "unit" in (kind.extra or {})
            inner = {"type": ["number", "string"]} if with_unit else _schema(kind.type)
            return (kind.extra_json_schema or {}) | inner
        case inspect.UnionType():
            return {"anyOf": [_schema(option) for option in kind.types]}
        case inspect.VarTupleType() | inspect.ListType():
            item = _schema(kind.item_type)
            return {"anyOf": [{"type": ["array", "null"], "items": item}, item]}
        case inspect.DictType():
            return {"type": ["object", "null"], "additionalProperties": _schema(kind.value_type)}
        case inspect.StructType():
            return {
                "type": "object",
                "properties": {field.encode_name: _field_schema(field) for field in kind.fields},
                "required": [field.encode_name for field in kind.fields if field.required],
                "additionalProperties": False,
            }
        case inspect.LiteralType():
            return {"enum": list(kind.values)}
        case inspect.IntType() | inspect.FloatType():
            limits = {"minimum": kind.ge, "maximum": kind.le}
            whole = isinstance(kind, inspect.IntType)
            return {"type": "integer" if whole else "number"} | {
                k: v for k, v in limits.items() if v is not None
            }
        case inspect.BoolType():
            return {"type": "boolean"}
        case inspect.NoneType():
            return {"type": "null"}
    # Text. An editor takes `3.10` for a number and `true` for a boolean; the loader keeps their spelling.
    return {"type": ["string", "number", "boolean"]}
