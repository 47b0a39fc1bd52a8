"""Rewrites of JSON Schemas, for what llguidance would refuse."""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from stoker.core.schemas import Schema, cases, member

_HOLDS_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Pydantic's, for fields that may hold any text.
_FREE_FORMATS = ("binary", "password", "path", "file-path", "directory-path")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_MOST_UNIONS = 256
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_FINE_RULES = (
    *("pattern", "patternProperties", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def restated(schema: Mapping[str, Any]) -> Schema:
    """It allows nothing that `schema` does not."""
    root = deepcopy(dict(schema))
    every = list(_subschemas(root))
    for each in every:
        _restate_format(each)
    # Each union may refer to all the others.
    for union in [each for each in every if "discriminator" in each][:_MOST_UNIONS]:
        if isinstance(tag := member(union, "discriminator", "propertyName"), str):
            _restate_union(union, tag, root)
    return root


def outlined(schema: Mapping[str, Any]) -> Schema:
    """With its structure, but no rules for the text of strings and numbers."""
    root = deepcopy(dict(schema))
    for each in _subschemas(root):
        for key in _FINE_RULES:
            each.pop(key, None)
        if isinstance(kind := each.get("type"), str) and kind not in _TYPES:
            del each["type"]
    return root


def _restate_format(schema: Schema) -> None:
    form = schema.get("format")
    if form in _FREE_FORMATS:
        del schema["format"]
    elif (version := re.fullmatch("uuid([1-8])", str(form))) and "pattern" not in schema:
        schema["pattern"] = _UUID % version[1]
        del schema["format"]


def _restate_union(union: Schema, tag: str, root: Schema) -> None:
    """Cases with fixed tags cannot overlap, once even a tag that has a default is required."""
    tagged = [x for x in cases([union], root) if member(x, "properties", tag)]
    are_fixed = all(
        member(x, "properties", tag, "enum") or member(x, "properties", tag, "const") is not None
        for x in tagged
    )
    if tagged and are_fixed and "oneOf" in union and "anyOf" not in union:
        union["anyOf"] = union.pop("oneOf")
        del union["discriminator"]
        for case in tagged:
            if isinstance(required := case.get("required", []), list) and tag not in required:
                case["required"] = [tag, *required]


def _subschemas(value: object) -> Iterator[Schema]:
    """Itself first. What is only data, such as a `const`, is not entered."""
    if isinstance(value, list):
        for each in value:
            yield from _subschemas(each)
    elif isinstance(value, dict):
        yield value
        for key, held in value.items():
            if key in _HOLDS_SCHEMAS:
                yield from _subschemas(held)
            elif key in _HOLDS_NAMED and isinstance(held, dict):
                yield from _subschemas(list(held.values()))
