"""From a conversation to its prompt, through the template that suits it."""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.checks import Checks
from stoker.core.errors import RequestError
from stoker.text.chat_template import ChatTemplate
from stoker.text.dialect import Dialect
from stoker.text.history import fit_messages, wrap_unparsed_arguments
from stoker.text.messages import template_messages

_END_OF_PREFILL = "STOKER0END0OF0PREFILL"

_check = Checks(RequestError)


class ChatTemplates:
    """Templates by name. Requests with tools take `tool_use` if it exists, others `default`."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._dialects: dict[str, Dialect] = {}

    @property
    def has_default(self) -> bool:
        return "default" in self._sources

    def dialect(self, *, has_tools: bool) -> Dialect:
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                "This model has no chat template. Send plain text as a completion, or give a "
                "template with --chat-template FILE (chat_template= in Python).",
                "messages",
            )
        if name not in self._dialects:
            self._dialects[name] = Dialect(ChatTemplate(self._sources[name], self._special_tokens))
        return self._dialects[name]

    def render(
        self,
        messages: object,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """A new turn is opened unless `add_generation_prompt` is false or a message continues."""
        if tools and not all(isinstance(tool, Mapping) for tool in tools):
            raise _check.refuse("tools", "a list of objects", tools)
        dialect = self.dialect(has_tools=bool(tools))
        checked = template_messages(messages, developer_role=dialect.developer_role)
        if continue_final_message:
            _check_continuation(checked[-1], add_generation_prompt)
            checked[-1]["content"] += _END_OF_PREFILL
        fitted = fit_messages(checked, tools, dialect)
        opens_turn = add_generation_prompt is not False and not continue_final_message
        try:
            prompt = dialect.template.render(fitted, tools, opens_turn, variables)
        except RequestError:
            if not wrap_unparsed_arguments(fitted):
                raise
            prompt = dialect.template.render(fitted, tools, opens_turn, variables)
        if not continue_final_message:
            return prompt
        prompt, found, _ = prompt.rpartition(_END_OF_PREFILL)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return prompt


def _check_continuation(last: Mapping[str, Any], add_generation_prompt: bool | None) -> None:
    if add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true.",
            "continue_final_message",
        )
    if last["role"] != "assistant" or "tool_calls" in last:
        raise RequestError(
            "Only an assistant's message without tool calls can be continued. "
            "End with one of those, or with a user's message or a tool's result.",
            "messages",
        )
