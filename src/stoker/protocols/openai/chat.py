"""/v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stoker.core.checks import Checks
from stoker.core.errors import RequestError
from stoker.core.sampling import MAX_LOGPROBS, SamplingParams
from stoker.protocols.body import token_limit
from stoker.protocols.conversation import Conversation
from stoker.protocols.job import Job, Json, ServedModel, count_thinking_tokens, encode_json, new_id
from stoker.protocols.openai.choices import TEXT_MARK, ChoicesBody, ChoicesReply
from stoker.protocols.openai.logprobs import ChoiceLogprobs
from stoker.protocols.openai.tools import read_toolbox
from stoker.protocols.toolbox import Toolbox
from stoker.text.answers.parser import AnswerParser
from stoker.text.answers.parts import Part
from stoker.text.images import Attached

_check = Checks(RequestError)


class ChatBody(ChoicesBody, kw_only=True):
    own_names: ClassVar[dict[str, str]] = {"prompt": "messages"}

    messages: list[Any]
    max_completion_tokens: int | None = None
    tools: list[Any] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # The template writes BOS itself.
    chat_template_kwargs: Json | None = None

    def prepare(self, model: ServedModel, unused: list[str]) -> Job:
        limit = token_limit("max_completion_tokens", self.max_completion_tokens) or self.max_tokens
        params = self.choices_params(model, limit, unused, logprobs=self._num_top_logprobs())
        toolbox = read_toolbox(
            self.tools,
            self.tool_choice,
            unused,
            is_parallel=self.parallel_tool_calls,
            is_nested=True,
        )
        images: Attached = []
        conversation = Conversation(
            messages=model.text.inline_images(self.messages, "messages", images),
            images=images,
            toolbox=toolbox,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            output_format=self.answer_format(),
        )
        conversation.set_variables(model, self.chat_template_kwargs, unused)
        if self.reasoning_effort is not None:
            conversation.set_effort(model, self.reasoning_effort, "reasoning_effort", unused)
        if (budget := self.thinking_token_budget) is not None:
            conversation.set_budget(model, budget, "thinking_token_budget", unused)
        prompt = conversation.render(model)
        parsers = [conversation.parser(model, prompt) for _ in range(params.n)]
        prompt_ids = conversation.encode(model, prompt, params, self.add_special_tokens)
        params = conversation.constrain(model, prompt, params, unused)
        reply = ChatReply(model.name, self, params, parsers, toolbox)
        return Job([prompt_ids], params, reply, parsers[0].markup)

    def _num_top_logprobs(self) -> int | None:
        num_top = _check.integer("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if num_top and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return num_top if self.logprobs else None


@dataclass(slots=True)
class _Answer:
    """One choice's progress."""

    parser: AnswerParser
    num_calls: int = 0
    call_keys: tuple[str, str] = ("function", "arguments")


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        model_name: str,
        body: ChatBody,
        params: SamplingParams,
        parsers: list[AnswerParser],
        toolbox: Toolbox,
    ) -> None:
        super().__init__(model_name, body, params, 1)
        self._answers = list(map(_Answer, parsers))
        self._toolbox = toolbox
        self._around_thinking: list[bytes] | None = None
        if body.stream and self._is_uniform:
            content = {"delta": {"content": TEXT_MARK}}
            self._before_text, self._after_text = self._around_text(content)

    def whole(self, texts: Sequence[str]) -> Json:
        messages = [{"message": each} for each in map(self._message, self._answers, texts)]
        return self._whole(messages) | self._prompt_ids()

    def first_events(self, index: int) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return self._chunk(index, opening, **self._prompt_ids())

    def events(self, index: int, text: str) -> bytes:
        if not text:
            return b""
        parser = self._answers[index].parser
        if self._is_uniform and parser.is_plain:
            return self._before_text + encode_json(text) + self._after_text
        if self._around_thinking and parser.passes_as_thinking(text):
            return encode_json(text).join(self._around_thinking)
        return b"".join(self._part_event(index, part) for part in parser.push(text))

    def last_events(self, index: int, text: str) -> bytes:
        parts = self._answers[index].parser.push(text, is_last=True)
        events = b"".join(self._part_event(index, part) for part in parts)
        return events + self._chunk(index, {"delta": {}}, is_last=True)

    def _message(self, answer: _Answer, whole_text: str) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        calls: list[Json] = []
        for kind, text in answer.parser.push(whole_text, is_last=True):
            if kind == "text":
                message["content"] += text
            elif kind == "thinking":
                message |= _thinking(message.get("reasoning", "") + text)
            elif kind == "call":
                calls.append(self._begin_call(answer, text))
            else:
                outer, inner = answer.call_keys
                calls[-1][outer][inner] += text
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return message

    def _part_event(self, index: int, part: Part) -> bytes:
        kind, text = part
        if kind == "text":
            if self._is_uniform:
                return self._before_text + encode_json(text) + self._after_text
            return self._chunk(index, {"delta": {"content": text}})
        if kind == "thinking":
            if not self._is_uniform:
                return self._chunk(index, {"delta": _thinking(text)})
            if self._around_thinking is None:
                self._around_thinking = self._around_text({"delta": _thinking(TEXT_MARK)}, 2)
            return encode_json(text).join(self._around_thinking)
        answer = self._answers[index]
        outer, inner = answer.call_keys
        call = self._begin_call(answer, text) if kind == "call" else {outer: {inner: text}}
        calls = [{"index": answer.num_calls - 1, **call}]
        return self._chunk(index, {"delta": {"tool_calls": calls}})

    def _begin_call(self, answer: _Answer, name: str) -> Json:
        is_custom = self._toolbox.find(name).takes_free_text
        answer.call_keys = ("custom", "input") if is_custom else ("function", "arguments")
        answer.num_calls += 1
        outer, inner = answer.call_keys
        return {"id": new_id("call_"), "type": outer, outer: {"name": name, inner: ""}}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.generations[0].request.prompt_ids} if self._has_ids else {}

    def _new_logprobs(self, logprobs: ChoiceLogprobs) -> Json:
        return logprobs.for_chat()

    def _finish_reason(self, index: int) -> str | None:
        reason, answer = super()._finish_reason(index), self._answers[index]
        if answer.parser.was_stopped_in_call(self.generations[index].stop_reason):
            return reason
        return "tool_calls" if reason == "stop" and answer.num_calls else reason

    def _usage(self) -> Json:
        parsers = (answer.parser for answer in self._answers)
        num_thinking = sum(map(count_thinking_tokens, parsers, self.generations))
        usage = super()._usage()
        usage["completion_tokens_details"]["reasoning_tokens"] = num_thinking
        return usage


def _thinking(text: str) -> Json:
    """Clients read one name or the other."""
    return {"reasoning_content": text, "reasoning": text}
