"""Readers for calls with a tag around each argument: Qwen's XML and DeepSeek's DSML.

The arguments become JSON. Strings stream; other values wait for their closing tag.
"""

import ast
import json
import re

from stoker.core.schemas import cases, member
from stoker.text.answers.json_calls import read_named, read_objects
from stoker.text.answers.parts import TOOL_NAME, PartWriter, decode_json
from stoker.text.answers.scanner import Scanner, Waits

QWEN_FUNCTION = "<function="

_KEY = re.compile(r'[^<>"\n]*')
# The last is for a model that forgets to close its final argument.
_QWEN_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n</function>\n</tool_call>")
_JSON_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def dsml(*tags: str) -> tuple[str, ...]:
    """DSML's spellings of tags such as `/invoke>`. Later models put a space before the name."""
    return tuple(
        f"<{'/' * tag.startswith('/')}｜DSML｜{space}{tag.removeprefix('/')}"
        for tag in tags
        for space in ("", " ")
    )


DSML_INVOKE = dsml('invoke name="')


def read_qwen(scanner: Scanner, writer: PartWriter, opener: str) -> Waits[None]:
    """Values are not quoted, so the tool's schema says whether `1` is a number or a string."""
    if opener != QWEN_FUNCTION and not (yield from scanner.accept(QWEN_FUNCTION)):
        yield from read_objects(scanner, writer, opener)
        return
    name = yield from scanner.span(TOOL_NAME)
    if not name or not (yield from scanner.accept(">")):
        return
    writer.call(name)
    writer.arguments("{")
    separator = end = ""
    while (yield from scanner.accept("<parameter=")):
        key = (yield from scanner.span(_KEY)).strip()
        if not (yield from scanner.accept(">")):
            return
        yield from scanner.accept("\n", after_space=False)
        writer.arguments(f"{separator}{_encode(key)}: ")
        types = _types_of(writer.schemas.get(name), key)
        if not (end := (yield from _copy_value(scanner, writer, _QWEN_VALUE_ENDS, types))):
            return
        separator = ", "
    # A call that was cut off must not look complete.
    if "</function>" in end or (yield from scanner.accept("</function>", "</tool_call>")):
        writer.arguments("}")


def read_dsml(scanner: Scanner, writer: PartWriter, opener: str) -> Waits[None]:
    if opener not in DSML_INVOKE and not (yield from scanner.accept(*DSML_INVOKE)):
        return
    name = yield from scanner.span(TOOL_NAME)
    if not name or not (yield from scanner.accept('">')):
        return
    if (yield from read_named(scanner, writer, name)):
        return
    writer.call(name)
    writer.arguments("{")
    separator = ""
    while (yield from scanner.accept(*dsml('parameter name="'))):
        key = yield from scanner.span(_KEY)
        rest = yield from scanner.accept('" string="true">', '" string="false">', '">')
        if rest is None:
            return
        writer.arguments(f"{separator}{_encode(key)}: ")
        types = {"string"} if "true" in rest else set()
        if not (yield from _copy_value(scanner, writer, dsml("/parameter>"), types)):
            return
        separator = ", "
    if (yield from scanner.accept(*dsml("/invoke>"))):
        writer.arguments("}")


def bare_value(text: str, types: frozenset[str] | set[str] = frozenset()) -> str:
    """The JSON for an unquoted value. It is a string unless it reads as one of `types`."""
    try:
        value = decode_json(text)
    except ValueError:
        try:  # Templates print Python's True and None, and models learn them.
            value = decode_json(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = text
    if "string" in types and not types & _JSON_TYPES.get(type(value), set()):
        value = text
    return _encode(value)


def _copy_value(
    scanner: Scanner, writer: PartWriter, ends: tuple[str, ...], types: set[str]
) -> Waits[str]:
    """Returns the tag that ended the value, or nothing if it was cut off."""
    if types == {"string"}:
        writer.arguments('"')
        end = yield from scanner.through(ends, writer.string_argument)
        writer.arguments('"' if end else "")
    else:
        pieces: list[str] = []
        end = yield from scanner.through(ends, pieces.append)
        writer.arguments(bare_value("".join(pieces), types) if end else "".join(pieces))
    return end or ""


def _types_of(parameters: object, key: str) -> set[str]:
    declared = (member(each, "properties", key) for each in cases([parameters], parameters))
    types = set[str]()
    for schema in cases(declared, parameters):
        stated = schema.get("type")
        types |= {str(x) for x in (stated if isinstance(stated, list) else [stated]) if x}
        choices = schema.get("enum", [schema.get("const")])
        if isinstance(choices, list) and all(isinstance(each, str) for each in choices):
            types.add("string")
    return types


def _encode(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
