"""Finds one's way about a JSON Schema. Schemas come from clients, and may hold anything."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

Schema = dict[str, Any]


def member(schema: object, *keys: str) -> Any:
    """None if it is not there."""
    return reduce(lambda x, key: x.get(key) if isinstance(x, dict) else None, keys, schema)


def cases(schemas: Iterable[object], root: object) -> Iterator[Schema]:
    """These, and all that they refer to or combine, each once."""
    left, seen = list(schemas), set()
    while left:
        if not isinstance(schema := left.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        if isinstance(target := schema.get("$ref"), str):
            left.append(member(root, *target.split("/")[1:]))
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(options := schema.get(key), list):
                left += options
