"""The one form of a chat. Every protocol builds it, and gets a prompt and the answer's parser."""

from dataclasses import dataclass, field, replace
from typing import Any

from stoker.core.checks import Checks
from stoker.core.constraints import ThinkingParams
from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams
from stoker.protocols.body import with_grammar
from stoker.protocols.call_grammar import answer_grammar, call_grammar
from stoker.protocols.job import Json, ServedModel
from stoker.protocols.output_formats import OutputFormat
from stoker.protocols.toolbox import Toolbox
from stoker.text.answers import harmony
from stoker.text.answers.formats import HARMONY_THINKING, HERMES, CallFormat
from stoker.text.answers.parser import AnswerParser
from stoker.text.dialect import EFFORTS, Dialect
from stoker.text.images import Attached

# In tokens, for a template that has no levels of its own. Higher efforts have no limit.
_EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}

_check = Checks(RequestError)


@dataclass(slots=True, kw_only=True)
class Conversation:
    messages: list[Any]  # In the form of OpenAI's chat.
    toolbox: Toolbox
    variables: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    output_format: OutputFormat | None = None
    thinking_budget: int | None = None
    images: Attached = field(default_factory=list)  # Those whose markers the messages hold.

    def dialect(self, model: ServedModel) -> Dialect:
        return model.text.templates.dialect(has_tools=bool(self.toolbox.tools))

    def set_variables(self, model: ServedModel, given: Json | None, unused: list[str]) -> None:
        """A request's `chat_template_kwargs`. Those that the template never reads are reported."""
        if given:
            known = self.dialect(model).template.names
            unused += [f"chat_template_kwargs.{name}" for name in given if name not in known]
            self.variables = given

    def set_effort(self, model: ServedModel, effort: str, name: str, unused: list[str]) -> None:
        """`name` is the request's field, which is reported if the template has no use for it."""
        dialect = self.dialect(model)
        switches = dialect.effort_variables(_check.choice(name, effort, EFFORTS))
        if dialect.thinking and "reasoning_effort" not in switches:
            self.thinking_budget = _EFFORT_BUDGETS.get(effort)
        self.set_switches(switches, name, [] if dialect.thinking else unused)

    def set_budget(self, model: ServedModel, budget: int, name: str, unused: list[str]) -> None:
        """-1 is no limit, as in vLLM."""
        self.thinking_budget = None if _check.integer(name, budget, -1) < 0 else budget
        if self.dialect(model).thinking is None:
            unused.append(name)

    def set_switches(self, switches: Json, name: str, unused: list[str]) -> None:
        if not switches:
            unused.append(name)
        self.variables = switches | (self.variables or {})

    def render(self, model: ServedModel) -> str:
        prompt = model.text.templates.render(
            self.messages,
            tools=self.toolbox.for_template(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=self.variables,
        )
        # gpt-oss opens its thinking and its answer alike, so a grammar needs that settled.
        has_grammar = self._constrains_calls() or self.output_format
        is_harmony = self.dialect(model).thinking is HARMONY_THINKING
        if has_grammar and is_harmony and prompt.endswith(harmony.START):
            return prompt + HARMONY_THINKING.opener
        return prompt

    def count_tokens(self, model: ServedModel) -> int:
        tokenizer = model.text.require_tokenizer("Chat", "messages")
        prompt = self.render(model)
        token_ids = tokenizer.encode(prompt, add_special_tokens=model.text.adds_bos_to(prompt))
        return len(model.text.with_images(token_ids, self.images, model.context))

    def encode(
        self,
        model: ServedModel,
        prompt: str,
        params: SamplingParams,
        add_special_tokens: bool = False,
    ) -> list[int]:
        add_special_tokens = add_special_tokens or model.text.adds_bos_to(prompt)
        token_ids = model.encode(prompt, params, add_special_tokens=add_special_tokens)
        return model.text.with_images(token_ids, self.images, model.context)

    def parser(self, model: ServedModel, prompt: str) -> AnswerParser:
        tools = self.toolbox.tools
        return AnswerParser(
            self.dialect(model).thinking,
            self._call_format(model) if tools else None,
            schemas={name: tool.parameters for name, tool in tools.items()},
            free_text_tools=[name for name, tool in tools.items() if tool.takes_free_text],
            max_calls=None if self.toolbox.allows_parallel_calls else 1,
            starts_in_thinking=self._starts_in_thinking(model, prompt),
            is_continuation=self.continue_final_message,
        )

    def constrain(
        self, model: ServedModel, prompt: str, params: SamplingParams, unused: list[str]
    ) -> SamplingParams:
        """Adds the grammar that the answer's format and the tools call for, and the budget."""
        toolbox, answer = self.toolbox, self.output_format
        special_ids = model.text.require_tokenizer("Chat", "messages").special_ids
        calls, is_open = self.dialect(model).calls, self._starts_in_thinking(model, prompt)
        if self._constrains_calls():
            grammar = call_grammar(toolbox, self._call_format(model), special_ids, answer)
            params = with_grammar(params, grammar, unused)
        elif answer is not None:
            lead = calls.answer_lead if calls and is_open else ""
            params = with_grammar(params, answer_grammar(lead, special_ids, answer), unused)
        tags = self.dialect(model).thinking
        if tags is None or (params.guided_decoding is None and self.thinking_budget is None):
            return params
        if tags is HARMONY_THINKING and params.guided_decoding and not is_open:
            return params  # The prompt is past the thinking.
        thinking = ThinkingParams(
            budget=self.thinking_budget,
            opener=tags.opener,
            closer=tags.closer,
            is_open=is_open,
        )
        return replace(params, thinking=thinking)

    def _constrains_calls(self) -> bool:
        tools = self.toolbox.tools.values()
        is_strict = any(tool.is_strict for tool in tools)
        return self.toolbox.must_call or is_strict or bool(tools and self.output_format)

    def _call_format(self, model: ServedModel) -> CallFormat:
        calls = self.dialect(model).calls
        if calls is None and not self.toolbox.must_call:
            raise RequestError(
                "This model's chat template writes tool calls in a format that Stoker cannot "
                "read. Force a call with tool_choice, or serve it with another --chat-template.",
                "tools",
            )
        return calls or HERMES

    def _starts_in_thinking(self, model: ServedModel, prompt: str) -> bool:
        """Some templates open the thinking themselves, and so can a message that continues."""
        if (tags := self.dialect(model).thinking) is None:
            return False
        length = len(tags.opener) + len("\n\n")
        if self.continue_final_message:
            length += len(str(self.messages[-1].get("content")))
        tail = prompt[-length:]
        return tail.rfind(tags.opener) > tail.rfind(tags.closer)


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
