"""Rewrites a conversation so that its template shows all of it, in the order it was sent.

A message is rewritten the same way whatever follows it. A conversation that grows therefore
keeps its prefix, and finds that in the KV cache.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.text.answers import formats
from stoker.text.dialect import Dialect

Message = dict[str, Any]

UNPARSED_ARGUMENTS = "unparsed_arguments"

_SYSTEM_ROLES = ("system", "developer")


def fit_messages(
    messages: list[Message], tools: Sequence[Mapping[str, Any]] | None, dialect: Dialect
) -> list[Message]:
    """Takes the result of `template_messages`, and may change it."""
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _fit_calls(messages, dialect)
    if tools and not dialect.shows_tools:
        messages = _with_tools_described(messages, tools, dialect)
    return _fit_roles(messages, dialect) if len(messages) > 1 else messages


def wrap_unparsed_arguments(messages: list[Message]) -> bool:
    """For templates that take only mappings. Returns whether anything changed."""
    functions = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    broken = [each for each in functions if not isinstance(each["arguments"], Mapping)]
    for function in broken:
        function["arguments"] = {UNPARSED_ARGUMENTS: function["arguments"]}
    return bool(broken)


def _fit_calls(messages: list[Message], dialect: Dialect) -> list[Message]:
    if dialect.calls is formats.MISTRAL:
        _shorten_ids(messages)
    if dialect.calls is formats.LLAMA3:
        return _with_one_call_a_turn(messages)
    if dialect.calls is formats.HARMONY:
        return _with_one_call_a_turn(list(map(_with_thinking_alone, messages)))
    if dialect.shows_calls or dialect.calls is None:
        return messages
    fitted: list[Message] = []
    for message in messages:
        if calls := message.pop("tool_calls", None):
            functions = [call["function"] for call in calls]
            markup = dialect.calls.frame.write(
                [(f["name"], _as_json(f["arguments"])) for f in functions]
            )
            gap = "\n" if message["content"] and dialect.calls is formats.HERMES else ""
            message["content"] += gap + markup
        if message["role"] == "tool" and not dialect.knows_tools:
            _add_user_text(fitted, f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            fitted.append(message)
    return fitted


def _with_thinking_alone(message: Message) -> Message:
    """gpt-oss's template calls it `thinking`, and refuses text beside that and a call."""
    if "tool_calls" in message and (thought := message.get("reasoning_content")):
        _append(merged := {"content": thought}, message["content"])
        return message | {"thinking": merged["content"].rstrip(), "content": ""}
    return message


def _shorten_ids(messages: list[Message]) -> None:
    """Mistral's templates insist on nine letters or digits."""
    holders = [(message, "tool_call_id") for message in messages if message["role"] == "tool"]
    holders += [(call, "id") for message in messages for call in message.get("tool_calls", ())]
    for holder, key in holders:
        given = str(holder.get(key))
        if not (len(given) == 9 and given.isalnum()):
            holder[key] = hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Some templates refuse or drop parallel calls, so each goes just before its result."""
    fitted: list[Message] = []
    waiting: list[Message] = []
    preface: Message = {}  # The rest of their message, which goes with the first.

    def add_turn(call: Message) -> None:
        waiting.remove(call)
        fitted.append({"role": "assistant", "content": "", **preface, "tool_calls": [call]})
        preface.clear()

    for message in messages:
        for call in list(waiting):
            if message["role"] != "tool" or call.get("id") == message.get("tool_call_id"):
                add_turn(call)
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting += calls
            preface.update(message)
        else:
            fitted.append(message)
    for call in list(waiting):
        add_turn(call)
    return fitted


def _with_tools_described(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], dialect: Dialect
) -> list[Message]:
    write = (dialect.calls or formats.HERMES).frame.write
    listing = "\n".join(_as_json(tool.get("function", tool)) for tool in tools)
    example = write([_example_call(tools[0].get("function", tools[0]))])
    text = (
        f"These tools are available, each described by one line of JSON:\n{listing}\n\n"
        "To use one, write a call like this, with your own values, and wait for its result:\n"
        + example
    )
    if messages[0]["role"] in _SYSTEM_ROLES:
        _append(messages[0], text)
        return messages
    return [{"role": "system", "content": text}, *messages]


def _example_call(function: Any) -> tuple[str, str]:
    """With a real tool's names, since small models copy placeholders."""
    try:
        keys = dict.fromkeys(function.get("parameters", {}).get("properties", {}), "...")
        return function["name"], _as_json(keys)
    except (AttributeError, KeyError, TypeError):
        return "TOOL_NAME", "{}"


def _fit_roles(messages: list[Message], dialect: Dialect) -> list[Message]:
    fitted: list[Message] = []
    is_after_moved = False
    for message in messages:
        role, previous = message["role"], fitted[-1]["role"] if fitted else None
        is_moved = role in _SYSTEM_ROLES and not (
            dialect.keeps_system_in_place if fitted else dialect.takes_system
        )
        if is_moved and previous in (*_SYSTEM_ROLES, "tool"):
            # After a tool, a user's turn would make some templates drop the thinking before it.
            _append(fitted[-1], message["content"])
        elif is_moved or (
            role == previous == "user" and (is_after_moved or not dialect.takes_repeated_roles)
        ):
            _add_user_text(fitted, message["content"])
        else:
            fitted.append(message)
        is_after_moved = is_moved
    return fitted


def _add_user_text(messages: list[Message], text: str) -> None:
    if messages and messages[-1]["role"] == "user":
        _append(messages[-1], text)
    else:
        messages.append({"role": "user", "content": text})


def _append(message: Message, text: str) -> None:
    message["content"] += f"\n\n{text}" if message["content"] else text


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
