"""Rewrites of JSON Schemas, for what llguidance would refuse."""

import re
from collections.abc import Callable, Mapping
from typing import Any

Schema = dict[str, Any]

_HOLDS_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Pydantic's, for fields that may hold any text.
_FREE_FORMATS = ("binary", "password", "path", "file-path", "directory-path")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_FINE_RULES = (
    *("pattern", "patternProperties", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def restated(schema: Mapping[str, Any]) -> Schema:
    """It allows nothing that `schema` does not."""
    return _rewrite(schema, _restate)


def outlined(schema: Mapping[str, Any]) -> Schema:
    """With its structure, but no rules for the text of strings and numbers."""
    return _rewrite(schema, _outline)


def _restate(schema: Schema) -> None:
    form = schema.get("format")
    if form in _FREE_FORMATS:
        del schema["format"]
    elif (version := re.fullmatch("uuid([1-8])", str(form))) and "pattern" not in schema:
        schema["pattern"] = _UUID % version[1]
        del schema["format"]
    # A tag that has a default is not listed as required, but only it tells the cases apart.
    tag = schema.get("discriminator")
    if "oneOf" in schema and isinstance(tag, Mapping) and "propertyName" in tag:
        schema.setdefault("required", [tag["propertyName"]])


def _outline(schema: Schema) -> None:
    for key in _FINE_RULES:
        schema.pop(key, None)
    if isinstance(kind := schema.get("type"), str) and kind not in _TYPES:
        del schema["type"]


def _rewrite(value: Any, change: Callable[[Schema], None]) -> Any:
    if isinstance(value, list):
        return [_rewrite(each, change) for each in value]
    if not isinstance(value, Mapping):
        return value
    change(schema := dict(value))
    for key, held in schema.items():
        if key in _HOLDS_SCHEMAS:
            schema[key] = _rewrite(held, change)
        elif key in _HOLDS_NAMED and isinstance(held, Mapping):
            schema[key] = {name: _rewrite(each, change) for name, each in held.items()}
    return schema
