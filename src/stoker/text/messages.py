"""Checks chat messages in OpenAI's form, and puts them in the form that templates expect."""

import contextlib
from collections.abc import Mapping
from typing import Any

from stoker.core.checks import Checks, quoted
from stoker.core.errors import RequestError
from stoker.text.answers.parts import FREE_TEXT_PARAMETER, decode_json

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")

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
    result["content"] = "" if may_be_absent else text_of(content, f"{name}.content")
    if (reasoning := result.get("reasoning_content", result.get("reasoning"))) is not None:
        if not isinstance(reasoning, str):
            raise _check.refuse(f"{name}.reasoning_content", "a string", reasoning)
        result["reasoning_content"] = result["reasoning"] = reasoning  # Templates read either.
    if (calls := result.get("tool_calls")) is not None:
        if not isinstance(calls, list):
            raise _check.refuse(f"{name}.tool_calls", "a list of objects", calls)
        result["tool_calls"] = [
            _template_call(call, f"{name}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    return result


def text_of(content: object, name: str, separator: str = "\n") -> str:
    """The text of content that is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _check.refuse(name, "a string or a list of text parts", content)
    return separator.join(part_text(part, f"{name}[{index}]") for index, part in enumerate(content))


def part_text(part: Any, name: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind is not None and kind not in _TEXT_PARTS:
        raise RequestError(f"{name} has the type {quoted(kind)}, but only text is supported.", name)
    text = part.get("refusal" if kind == "refusal" else "text") if kind else None
    if not isinstance(text, str):
        raise _check.refuse(name, '{"type": "text", "text": STRING}', part)
    return text


def _template_call(call: object, name: str) -> dict[str, Any]:
    if not isinstance(call, Mapping):
        raise _check.refuse(name, "an object", call)
    function = call.get("function")
    if isinstance(custom := call.get("custom"), Mapping):
        arguments = {FREE_TEXT_PARAMETER: custom.get("input", "")}
        function = {"name": custom.get("name"), "arguments": arguments}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _check.refuse(f"{name}.function", "an object with a name and arguments", function)
    parsed = function.get("arguments") or {}
    if isinstance(parsed, str):
        # If they were cut off in an earlier turn, they stay a string.
        with contextlib.suppress(ValueError):
            parsed = decode_json(parsed)
    return {**call, "type": "function", "function": {**function, "arguments": parsed}}
