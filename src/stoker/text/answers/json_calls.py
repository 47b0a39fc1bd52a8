"""Readers for calls whose arguments are JSON: Hermes, Llama 3, Mistral and DeepSeek V3.

A reader starts just after its opening marker. If it reports no call, what it took is text again.
Arguments are passed on as the model wrote them.
"""

import json

from stoker.text.answers.parts import TOOL_NAME, PartWriter, decode_json
from stoker.text.answers.scanner import Scanner, Sink, Waits

DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>"
DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"
DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")
# Models write line breaks inside strings, where JSON allows none.
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def read_objects(scanner: Scanner, writer: PartWriter, opener: str) -> Waits[None]:
    """`{"name": ..., "arguments": ...}`, alone or in a list."""
    is_list = yield from scanner.accept("[")
    while (yield from _read_object(scanner, writer, only_offered=False)) and is_list:
        if (yield from scanner.accept(",", "]")) != ",":
            return
        scanner.mark()


def read_llama(scanner: Scanner, writer: PartWriter, opener: str) -> Waits[None]:
    """With no marker, only an offered tool's name tells a call from an answer in JSON."""
    while (yield from _read_object(scanner, writer, only_offered=not opener)):
        yield from scanner.accept(";", ",")
        scanner.mark()


def read_mistral(scanner: Scanner, writer: PartWriter, opener: str) -> Waits[None]:
    """A list of objects in older models, and `NAME[ARGS]{...}` in newer ones."""
    if (yield from scanner.peek_past_space()) in ("[", "{"):
        yield from read_objects(scanner, writer, opener)
        return
    name = yield from scanner.span(TOOL_NAME)
    if (yield from scanner.accept("[CALL_ID]")):
        yield from scanner.span(TOOL_NAME)
    yield from scanner.accept("[ARGS]")
    yield from read_named(scanner, writer, name)


def read_deepseek(scanner: Scanner, writer: PartWriter, opener: str) -> Waits[None]:
    """V3 and R1 write `function`, a separator, the name and fenced JSON; V3.1 has no extras."""
    yield from scanner.accept(DEEPSEEK_CALL)
    name = yield from scanner.span(TOOL_NAME)
    if not (yield from scanner.accept(DEEPSEEK_SEPARATOR)):
        return
    if (yield from scanner.peek_past_space()) != "{":
        name = yield from scanner.span(TOOL_NAME)
        yield from scanner.accept("```json", "```")
    if (yield from read_named(scanner, writer, name)):
        yield from scanner.accept("```")


def copy_string(scanner: Scanner, sink: Sink) -> Waits[None]:
    """Copies the JSON string that comes next, with its quotes."""

    def escaped(text: str) -> None:
        sink(text.translate(_ESCAPES))

    sink(scanner.take(1))
    while marker := (yield from scanner.through(('"', "\\"), escaped)):
        sink(marker)
        if marker == '"':
            return
        yield from scanner.peek()
        sink(scanner.take(1))


def read_named(scanner: Scanner, writer: PartWriter, name: str) -> Waits[bool]:
    if not name or (yield from scanner.peek_past_space()) != "{":
        return False
    writer.call(name)
    yield from _copy_value(scanner, writer.arguments)
    return True


def _read_object(scanner: Scanner, writer: PartWriter, *, only_offered: bool) -> Waits[bool]:
    """Whether it was a call. Arguments that come before the name wait for it."""
    if not (yield from scanner.accept("{")):
        return False
    is_named = has_arguments = False
    early: list[str] = []
    while key := (yield from _read_string(scanner)):
        if not (yield from scanner.accept(":")):
            break
        if key == "name" and not is_named:
            name = yield from _read_string(scanner)
            if not name or (only_offered and name not in writer.schemas):
                return False
            is_named = True
            writer.call(name)
            writer.arguments("".join(early))
        elif key in _ARGUMENT_KEYS and not has_arguments:
            sink = writer.arguments if is_named else early.append
            has_arguments = yield from _copy_arguments(scanner, sink)
        elif is_named or key in _OTHER_KEYS:
            yield from _copy_value(scanner, lambda _: None)
        else:
            return False
        if not (yield from scanner.accept(",")):
            break
    if (yield from scanner.accept("}")) and is_named and not has_arguments:
        writer.arguments("{}")
    return is_named


def _copy_arguments(scanner: Scanner, sink: Sink) -> Waits[bool]:
    """Whether there were any."""
    if (yield from scanner.accept("null")):
        return False
    if (yield from scanner.peek()) == '"':  # JSON inside a string, as OpenAI's API has it.
        text = yield from _read_string(scanner)
        sink(text)
        return bool(text)
    yield from _copy_value(scanner, sink)
    return True


def _read_string(scanner: Scanner) -> Waits[str]:
    """Empty unless a whole string comes next."""
    if (yield from scanner.peek_past_space()) != '"':
        return ""
    pieces: list[str] = []
    yield from copy_string(scanner, pieces.append)
    try:
        return decode_json("".join(pieces))
    except ValueError:
        return ""


def _copy_value(scanner: Scanner, sink: Sink) -> Waits[None]:
    """Markup outside a string ends the value too, since models forget closing brackets."""
    yield from scanner.peek_past_space()
    depth = 0
    while marker := (yield from scanner.until(tuple('"{}[],<`'), sink)):
        if marker in "<`" or (depth == 0 and marker in "}],"):
            return
        if marker == '"':
            yield from copy_string(scanner, sink)
        else:
            depth += (marker in "{[") - (marker in "}]")
            sink(scanner.take(1))
        if depth == 0:
            return
