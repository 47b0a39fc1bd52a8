"""Anthropic's messages and content blocks, rewritten as a chat."""

import re
from typing import Any, Literal

from msgspec import Struct

from stoker.protocols.conversation import add_call, add_text, assistant_turn
from stoker.protocols.fields import read_item, type_of, unsupported
from stoker.protocols.job import Json
from stoker.text.messages import part_text, text_of

# Claude Code opens its system prompt with this line. It changes with every request, so it would
# keep everything after it from being reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_BETWEEN_BLOCKS = "\n\n"


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Thinking(Struct):
    thinking: str


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class _Source(Struct):
    type: str
    data: str = ""
    content: str | list[Any] = ""


class _Document(Struct):
    source: _Source
    title: str = ""
    context: str = ""


class _SearchResult(Struct):
    source: str
    title: str
    content: list[Any]


class _ToolReference(Struct):
    tool_name: str


def chat_messages(
    system: str | list[Any], messages: list[Message], unused: list[str]
) -> list[Json]:
    chat: list[Json] = []
    if text := _BILLING_LINE.sub("", text_of(system, "system", _BETWEEN_BLOCKS)):
        chat.append({"role": "system", "content": text})
    for index, message in enumerate(messages):
        where = f"messages[{index}].content"
        if not message.content:
            _turn(chat, message.role)
        for number, block in enumerate(_blocks(message.content)):
            _add_block(chat, message.role, block, f"{where}[{number}]", unused)
    return chat


def _blocks(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _turn(chat: list[Json], role: str) -> Json:
    """Messages in a row with one role are one turn."""
    if not chat or chat[-1]["role"] != role:
        chat.append({"role": role, "content": ""})
    return chat[-1]


def _add_block(chat: list[Json], role: str, block: Any, where: str, unused: list[str]) -> None:
    kind = type_of(block, where)
    if kind == "thinking":
        thinking = read_item(block, _Thinking, where).thinking
        add_text(assistant_turn(chat), "reasoning_content", thinking)
    elif kind == "tool_use":
        use = read_item(block, _ToolUse, where)
        add_call(assistant_turn(chat), use.id, use.name, use.input)
    elif kind == "tool_result":
        result = read_item(block, _ToolResult, where)
        text = _BETWEEN_BLOCKS.join(
            _block_text(each, f"{where}.content[{index}]")
            for index, each in enumerate(_blocks(result.content))
        )
        text = f"Error: {text}" if result.is_error else text
        chat.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": text})
    elif kind == "redacted_thinking":  # Only Anthropic can read it.
        unused.append("messages.redacted_thinking")
    elif kind == "server_tool_use" or kind.endswith("_tool_result"):
        unused.append(f"tools.{kind}")
    else:
        add_text(_turn(chat, role), "content", _block_text(block, where))


def _block_text(block: Any, where: str) -> str:
    kind = type_of(block, where)
    if kind == "tool_reference":
        return read_item(block, _ToolReference, where).tool_name
    if kind == "search_result":
        found = read_item(block, _SearchResult, where)
        return "\n".join((found.title, found.source, text_of(found.content, f"{where}.content")))
    if kind == "document":
        document = read_item(block, _Document, where)
        source = document.source
        if source.type not in ("text", "content"):
            raise unsupported(where, "Send its text", f"{where}, a document that is not text,")
        text = source.data or text_of(source.content, f"{where}.source.content")
        return "\n".join(filter(None, (document.title, document.context, text)))
    return part_text(block, where)
