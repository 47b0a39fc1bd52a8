"""The reader for Gemma's calls, `call:NAME{key:value}`, which it rewrites as JSON.

Keys are bare, and strings stand unescaped between two special tokens.
"""

import json
import re

from stoker.text.answers.json_calls import copy_string
from stoker.text.answers.parts import TOOL_NAME, PartWriter
from stoker.text.answers.scanner import Scanner, Waits
from stoker.text.answers.tagged_calls import bare_value

GEMMA_QUOTES = ('<|"|>', "<escape>")

_KEY = re.compile(r"[^{}\[\],<:]*")
_VALUE = re.compile(r"[^{}\[\],<]*")


def read_gemma(scanner: Scanner, writer: PartWriter, opener: str) -> Waits[None]:
    if not (yield from scanner.accept("call:")):
        return
    name = yield from scanner.span(TOOL_NAME)
    if not name or (yield from scanner.peek_past_space()) != "{":
        return
    writer.call(name)
    brackets: list[str] = []
    previous = ""
    while ahead := (yield from scanner.peek_past_space()):
        if ahead in "{}[],:":
            previous = scanner.take(1)
            writer.arguments(previous + " " * (ahead in ",:"))
            if ahead in "{[":
                brackets.append(ahead)
            elif ahead in "}]":
                brackets.pop()
                if not brackets:
                    return
        elif ahead == '"':
            yield from copy_string(scanner, writer.arguments)
        elif ahead == "<":
            if not (quote := (yield from scanner.accept(*GEMMA_QUOTES))):
                return
            writer.arguments('"')
            if (yield from scanner.through((quote,), writer.string_argument)):
                writer.arguments('"')
        elif brackets[-1] == "{" and previous != ":":
            key = yield from scanner.span(_KEY)
            writer.arguments(json.dumps(key.strip(), ensure_ascii=False))
        else:
            writer.arguments(bare_value((yield from scanner.span(_VALUE)).strip()))
