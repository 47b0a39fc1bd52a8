"""Checks chat messages in OpenAI's form, and puts them in the form that templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from stoker.core.checks import Checks, quoted
from stoker.core.errors import RequestError

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

_check = Checks(RequestError)


def template_messages(messages: object, *, developer_role: str) -> list[dict[str, Any]]:
    """Copies of `messages` whose content is a string and whose tool arguments are mappings."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _check.refuse("messages", "a list of at least one message", messages)
    return [
        _template_message(message, f"messages[{index}]", developer_role)
        for index, message in enumerate(messages)
    ]


def _template_message(message: object, name: str, developer_role: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _check.refuse(name, "an object with a role and content", message)
    role = _check.choice(f"{name}.role", message.get("role"), _ROLES)
    # Clients echo absent fields as null or [], and templates test for a key's presence.
    result = {key: value for key, value in message.items() if value is not None and value != []}
    result["role"] = developer_role if role == "developer" else role
    content = message.get("content")
    may_be_absent = role == "assistant" and content is None
    result["content"] = "" if may_be_absent else _text_of(content, f"{name}.content")
    if (calls := result.get("tool_calls")) is not None:
        if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
            raise _check.refuse(f"{name}.tool_calls", "a list of objects", calls)
        result["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return result


def _text_of(content: object, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _check.refuse(name, "a string or a list of text parts", content)
    texts = []
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in (None, "text"):
            raise RequestError(
                f"{name}[{index}] has the type {quoted(kind)}, but only text is supported.", name
            )
        if kind is None or not isinstance(part.get("text"), str):
            raise _check.refuse(f"{name}[{index}]", '{"type": "text", "text": STRING}', part)
        texts.append(part["text"])
    return "\n".join(texts)


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):  # Cut off in an earlier turn: it stays a string.
        return call
    return {**call, "function": {**function, "arguments": arguments}}
