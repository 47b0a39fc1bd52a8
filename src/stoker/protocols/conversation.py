"""The one form of a chat. Every protocol builds it, and gets a prompt and the answer's parser."""

from dataclasses import dataclass
from typing import Any

from stoker.core.checks import Checks
from stoker.core.errors import RequestError
from stoker.protocols.job import Json, ServedModel
from stoker.protocols.toolbox import Toolbox
from stoker.text.answers.parser import AnswerParser
from stoker.text.dialect import EFFORTS, Dialect

_check = Checks(RequestError)


@dataclass(slots=True, kw_only=True)
class Conversation:
    messages: list[Any]  # In the form of OpenAI's chat.
    toolbox: Toolbox
    variables: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def dialect(self, model: ServedModel) -> Dialect:
        return model.text.templates.dialect(has_tools=bool(self.toolbox.tools))

    def set_effort(self, model: ServedModel, effort: str, name: str, unused: list[str]) -> None:
        """`name` is the request's field, which is reported if the template has no use for it."""
        switches = self.dialect(model).effort_variables(_check.choice(name, effort, EFFORTS))
        self.set_switches(switches, name, unused)

    def set_switches(self, switches: Json, name: str, unused: list[str]) -> None:
        if not switches:
            unused.append(name)
        self.variables = switches | (self.variables or {})

    def render(self, model: ServedModel) -> str:
        return model.text.templates.render(
            self.messages,
            tools=self.toolbox.for_template(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=self.variables,
        )

    def count_tokens(self, model: ServedModel) -> int:
        tokenizer = model.text.require_tokenizer("Chat", "messages")
        return len(tokenizer.encode(self.render(model), add_special_tokens=False))

    def parser(self, model: ServedModel, prompt: str) -> AnswerParser:
        dialect, tools = self.dialect(model), self.toolbox.tools
        if tools and dialect.calls is None:
            raise RequestError(
                "This model's chat template writes tool calls in a format that Stoker cannot "
                "read. Leave tools out, or serve it with another --chat-template.",
                "tools",
            )
        starts_in_thinking = False
        if tags := dialect.thinking:
            # Some templates open the thinking themselves, and so can a message that continues.
            length = len(tags.opener) + len("\n\n")
            if self.continue_final_message:
                length += len(str(self.messages[-1].get("content")))
            tail = prompt[-length:]
            starts_in_thinking = tail.rfind(tags.opener) > tail.rfind(tags.closer)
        return AnswerParser(
            tags,
            dialect.calls if tools else None,
            schemas={name: tool.parameters for name, tool in tools.items()},
            free_text_tools=[name for name, tool in tools.items() if tool.takes_free_text],
            max_calls=None if self.toolbox.allows_parallel_calls else 1,
            starts_in_thinking=starts_in_thinking,
            is_continuation=self.continue_final_message,
        )


def assistant_turn(messages: list[Json]) -> Json:
    """The last message if it is the assistant's, or else a new one. Items in a row are one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def add_text(message: Json, key: str, text: str) -> None:
    message[key] = "\n\n".join(filter(None, (message.get(key), text)))


def add_call(message: Json, call_id: str, name: str, arguments: object) -> None:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    message.setdefault("tool_calls", []).append(call)
