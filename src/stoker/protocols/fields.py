"""Reads a request's body, and decides how each field is treated.

A field is honoured (it is in the body's struct), refused by name, known to make no difference, or
unknown. The last two are reported but accepted, so that newer clients keep working.
"""

import codecs
import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.protocols.job import Json

# Fields that cannot be honoured, each with the values that ask for nothing. A body that has one
# of them as its own field honours it.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logits_processors": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "output_format": (),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "store": (False,),
    "background": (False,),
    "previous_response_id": (),
    "conversation": (),
    "container": (),
    "mcp_servers": ([],),
    "truncation": ("disabled",),
    "reasoning_effort": ("none",),
    "thinking_token_budget": (),
    "web_search_options": (),
    "use_beam_search": (False,),
    "length_penalty": (1, 1.0),
    "early_stopping": (False,),
    "allowed_token_ids": (),
    "continue_final_message": (False,),
    "return_token_ids": (False,),
    "chat_template": (),
    "documents": ([],),
    "prompt_embeds": (),
    "cache_salt": (),
    "priority": (0,),
    "deadline_seconds": (),
    "return_perf_metrics": (False,),
    "lora_request": (),
    "disaggregated_params": (),
}
STATELESS = "Nothing is stored here, so send the whole conversation with each request"
_INSTEAD = {
    "functions": 'Send each in tools, as {"type": "function", "function": ...}',
    "function_call": "Use tools and tool_choice",
    "response_format": "Use text.format in Responses, and output_config.format in Messages",
    "output_format": "Use output_config.format in Messages, and response_format in chat",
    "previous_response_id": STATELESS,
    "conversation": STATELESS,
    "chat_template": "Start the server with --chat-template FILE",
    "lora_request": "Name the adapter as the model",
}
# Objects whose own unknown fields are reported as well.
_NESTED = ("stream_options", "reasoning", "text", "thinking", "output_config", "structured_outputs")

_MAX_DEPTH = 128
_TOO_DEEP = f"The request's body is nested too deeply: it may have {_MAX_DEPTH} levels."
_NOT_UTF8 = "The request's body is not UTF-8."
_CONTAINERS = {dict, list}

_S = TypeVar("_S", bound=Struct)


def decode_object(data: bytes) -> Json:
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        fields = msgspec.json.decode(data)
    except UnicodeDecodeError:
        raise RequestError(_NOT_UTF8) from None
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except msgspec.DecodeError as error:
        raise RequestError(_why_not_json(data, error)) from None
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object.")
    if data.count(b"[") + data.count(b"{") > _MAX_DEPTH and _is_too_deep(fields):
        raise RequestError(_TOO_DEEP)
    return fields


def _why_not_json(data: bytes, error: msgspec.DecodeError) -> str:
    """Shows what arrived, since a shell may have changed it on the way."""
    if not data.strip():
        return "The request's body is empty. Send a JSON object."
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _NOT_UTF8
    problem = str(error).removeprefix("JSON is malformed: ")
    if found := re.search(r"\(byte (\d+)\)", problem):
        position = int(found[1])
        around = data[max(position - 24, 0) : position + 24].decode(errors="replace")
        problem += f", in {quoted(around)}"
    return f"The request's body is not valid JSON: {problem}."


def _is_too_deep(fields: Json) -> bool:
    level: list[Any] = [fields]
    for _ in range(_MAX_DEPTH):
        values = (each.values() if isinstance(each, dict) else each for each in level)
        # A long list of token ids is passed over without a Python step for each.
        mixed = (each for each in values if not _CONTAINERS.isdisjoint(map(type, each)))
        if not (level := [value for each in mixed for value in each if type(value) in _CONTAINERS]):
            return False
    return True


def read_body(fields: Json, kind: type[_S]) -> tuple[_S, list[str]]:
    """The request, and the names of the fields in it that will not be used."""
    fields = _without_nulls(fields)
    unused = []
    nested = {}
    for name, value in fields.items():
        if name in kind.__struct_fields__:
            if name in _NESTED and isinstance(value, dict):
                nested[name] = fields[name] = _without_nulls(value)
        elif name in _UNSUPPORTED:
            _refuse_unless_neutral(name, value)
        else:
            unused.append(name)
    try:
        body = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise _explain(error, "") from None
    for name, given in nested.items():
        known = getattr(body, name).__struct_fields__
        unused += [f"{name}.{inner}" for inner in given if inner not in known]
    return body, unused


def read_item(value: Any, kind: type[_S], name: str) -> _S:
    """An object inside a body, such as a tool, which errors call `name`."""
    try:
        return msgspec.convert(_without_nulls(value) if isinstance(value, dict) else value, kind)
    except msgspec.ValidationError as error:
        raise _explain(error, name) from None


def unknown_keys(value: Json, kind: type[Struct]) -> list[str]:
    """Those that `read_item` passed over. Every prompt is cached, so `cache_control` is met."""
    known = (*kind.__struct_fields__, "type", "cache_control")
    return [key for key, each in value.items() if key not in known and each is not None]


def type_of(item: object, name: str, default: str | None = None) -> str:
    """The `type` of an object that can be one of several kinds."""
    kind = (item.get("type") or default) if isinstance(item, dict) else None
    if not isinstance(kind, str):
        raise RequestError(f"{name} must be an object with a type.", name)
    return kind


def unsupported(name: str, advice: str = "Leave it out", what: str | None = None) -> RequestError:
    return RequestError(f"{what or name} is not supported. {advice}.", name)


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_unless_neutral(name: str, value: object) -> None:
    neutral = _UNSUPPORTED[name]
    # Types count: `logprobs: 0` asks for logprobs, although 0 == False.
    if not any(type(value) is type(other) and value == other for other in neutral):
        instead = f", or send {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
        raise unsupported(name, _INSTEAD.get(name, f"Leave it out{instead}"))


def _explain(error: msgspec.ValidationError, parent: str) -> RequestError:
    problem, _, path = str(error).partition(" - at `$")
    name = (parent + path.removesuffix("`")).removeprefix(".")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        name = f"{name}.{missing[1]}".removeprefix(".")
        return RequestError(f"{name} is required.", name)
    return RequestError(f"{name or 'The request'} is invalid. {problem}.", name or None)
