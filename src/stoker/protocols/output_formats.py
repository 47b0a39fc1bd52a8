"""The many spellings of structured output, each read into a part of a grammar."""

from typing import Any, NamedTuple

from msgspec import Struct

from stoker.core.checks import quoted
from stoker.core.constraints import GuidedDecodingParams
from stoker.core.errors import RequestError
from stoker.guides.grammars import Part, part_for
from stoker.protocols.fields import read_item, type_of, unknown_keys, unsupported
from stoker.protocols.job import Json


class OutputFormat(NamedTuple):
    part: Part
    name: str  # The field that asked for it.


class StructuredOutputs(Struct):
    """vLLM's."""

    json: Json | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class _Schema(Struct):
    schema: Json | None = None
    name: Any = None
    description: Any = None
    strict: Any = None


class _Regex(Struct):
    regex: str


class _Ebnf(Struct):
    ebnf: str


def output_format(name: str, **wanted: Any) -> OutputFormat:
    """`wanted` is as for `GuidedDecodingParams`."""
    try:
        params = GuidedDecodingParams(**wanted)
    except RequestError as error:
        raise RequestError(f"{name} is invalid. {error}", name) from None
    return OutputFormat(part_for(params, name), name)


def typed_format(value: Json | None, name: str) -> OutputFormat | None:
    """OpenAI's `response_format`, TensorRT-LLM's further types, and the flat form of the others."""
    kind = "text" if value is None else type_of(value, name)
    if value is None or kind == "text":
        return None
    has_schema = value.get("schema") is not None or value.get("json_schema") is not None
    if kind == "json_object" and not has_schema:  # llama.cpp's clients add one.
        return output_format(name, json_object=True)
    if kind == "regex":
        return output_format(name, regex=read_item(value, _Regex, name).regex)
    if kind == "ebnf":
        return output_format(name, grammar=read_item(value, _Ebnf, name).ebnf)
    if kind not in ("json_schema", "json", "json_object"):
        advice = "Use text, json_object, json_schema, regex or ebnf"
        raise unsupported(name, advice, f"The {name} type {quoted(kind)}")
    if not has_schema:
        problem = f"{name} has the type {kind}, but no schema. For any object, use json_object."
        raise RequestError(problem, name)
    holder = value if value.get("json_schema") is None else value["json_schema"]
    schema = read_item(holder, _Schema, name).schema
    if schema is None and (strays := unknown_keys(holder, _Schema)):
        raise RequestError(
            f"{name}.json_schema has the key {quoted(strays[0])}, and no schema. It must look like "
            '{"name": ..., "schema": {...}}.',
            name,
        )
    return output_format(name, json=schema or {})


def only_format(*formats: OutputFormat | None) -> OutputFormat | None:
    given = [each for each in formats if each is not None]
    if len(given) > 1:
        first, second = given[0].name, given[1].name
        raise RequestError(f"{first} and {second} each set the output's format. Send one.", second)
    return given[0] if given else None
