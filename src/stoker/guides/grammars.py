"""Grammars in llguidance's format, from what users ask for. Whatever is returned has compiled."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from stoker.core.constraints import Grammar, GuidedDecodingParams
from stoker.core.errors import RequestError
from stoker.guides.schemas import restated
from stoker.guides.trial import problem_with

MAX_GRAMMAR_BYTES = 2**20
_MAX_GBNF_RULES = 4096  # Converting them takes time as the square of their number.
_MAX_ERROR_LENGTH = 400

# Enough to indent, yet a weak model cannot write white space for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,32}"}
_LOOSE_JSON_OPTIONS = {"lenient": True, "coerce_one_of": True}
# Otherwise fixed text would allow one spelling, which a bad word or a stop id could rule out.
_ANY_SPELLING = '%llguidance {"no_forcing": true}\n'
_LARK_START = re.compile(r"(?m)^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:))")
_GBNF_WORD = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[\w-]+')
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
# By what llguidance says, the option that gets past it.
_WAYS_OUT = {"Unknown format": "lenient", "coerce_one_of": "coerce_one_of"}

Part = dict[str, Any]  # One grammar, which a Lark rule can name as `@name`.


def combine(lark: str, parts: Mapping[str, Part], name: str) -> Grammar:
    """Errors blame the request's field `name`."""
    grammars = [
        {"lark_grammar": _ANY_SPELLING + lark},
        *({"name": key, **part} for key, part in parts.items()),
    ]
    try:
        source = json.dumps({"grammars": grammars}, ensure_ascii=False, allow_nan=False)
        size_bytes = len(source.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} cannot be written as JSON: {error}", name) from None
    if size_bytes > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{name} is larger than {MAX_GRAMMAR_BYTES >> 20} MiB.", name)
    if problem := problem_with(source):
        options = (option for mark, option in _WAYS_OUT.items() if mark in problem)
        advice = "".join(f' (put "x-guidance": {{"{x}": true}} in the schema)' for x in options)
        raise RequestError(f"{name} cannot be enforced. {_shorten(problem)}{advice}", name)
    return Grammar(source)


def grammar_of(part: Part, name: str) -> Grammar:
    return combine("start: @answer", {"answer": part}, name)


def part_for(wanted: GuidedDecodingParams, name: str) -> Part:
    if wanted.choice is not None:
        return {"lark_grammar": f"start: TEXT\nTEXT: {' | '.join(map(literal, wanted.choice))}"}
    try:
        if wanted.regex is not None:
            return {"lark_grammar": f"start: /{regex_to_lark(wanted.regex, 'dw')}/"}
        if wanted.grammar is not None:
            return {"lark_grammar": _as_lark(wanted.grammar)}
        schema = {"type": "object"} if wanted.json_object else wanted.json
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            return json_part(schema)
    except Exception as error:  # The converter raises nothing narrower.
        raise RequestError(f"{name} cannot be read. {_shorten(str(error))}", name) from None
    raise RequestError(f"{name} must be a JSON Schema object.", name)


def json_part(schema: Mapping[str, Any], *, is_exact: bool = True) -> Part:
    """Unless exact, keywords that cannot be enforced are passed over."""
    options = _JSON_OPTIONS if is_exact else _JSON_OPTIONS | _LOOSE_JSON_OPTIONS
    own = schema.get("x-guidance", {})
    options = options | own if type(own) is dict else own
    return {"json_schema": restated(schema) | {"x-guidance": options}}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark bars a bare DEL.


def _as_lark(grammar: str) -> str:
    if len(grammar) > MAX_GRAMMAR_BYTES or grammar.count("::=") > _MAX_GBNF_RULES:
        raise ValueError(f"It passes {MAX_GRAMMAR_BYTES >> 20} MiB or {_MAX_GBNF_RULES} rules.")
    if _LARK_START.search(grammar):
        return grammar
    # The converter keeps the name `start` for the root.
    other_name = "start-of-own" if re.search(r"(?m)^[ \t]*root\s*::=", grammar) else "root"

    def mend(word: re.Match[str]) -> str:
        if word[0][0] in '"[':
            return _ESCAPE.sub(_without_long_escape, word[0])
        return other_name if word[0] == "start" else word[0]

    return gbnf_to_lark(_GBNF_WORD.sub(mend, grammar))


def _without_long_escape(escape: re.Match[str]) -> str:
    """The converter drops their leading zeros, and then takes the letters after them for digits."""
    if not (digits := escape[1] or escape[2]) or 0xD800 <= (code := int(digits, 16)) < 0xE000:
        return escape[0]
    return f"\\x{code:02x}" if code < 256 else chr(code)


def _shorten(message: str) -> str:
    return " ".join(message[:_MAX_ERROR_LENGTH].split())
