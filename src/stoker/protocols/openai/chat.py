"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Any, ClassVar

from stoker.protocols.body import token_limit
from stoker.protocols.conversation import Conversation
from stoker.protocols.job import Job, Json, ServedModel, count_thinking_tokens, encode_json, new_id
from stoker.protocols.openai.choices import TEXT_MARK, ChoicesBody, ChoicesReply
from stoker.protocols.openai.tools import chat_toolbox
from stoker.protocols.toolbox import Toolbox
from stoker.text.answers.parser import AnswerParser
from stoker.text.answers.parts import Part


class ChatBody(ChoicesBody, kw_only=True):
    own_names: ClassVar[dict[str, str]] = {"prompt": "messages"}

    messages: list[Any]
    max_completion_tokens: int | None = None
    tools: list[Any] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # The template writes BOS itself.
    chat_template_kwargs: Json | None = None

    def prepare(self, model: ServedModel, unused: list[str]) -> Job:
        limit = token_limit("max_completion_tokens", self.max_completion_tokens) or self.max_tokens
        params = self.sampling_params(model, limit, self.stop)
        toolbox = chat_toolbox(self.tools, self.tool_choice, unused)
        toolbox.allows_parallel_calls = self.parallel_tool_calls
        conversation = Conversation(
            messages=self.messages,
            toolbox=toolbox,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        if self.reasoning_effort is not None:
            conversation.set_effort(model, self.reasoning_effort, "reasoning_effort", unused)
        prompt = conversation.render(model)
        parser = conversation.parser(model, prompt)
        prompt_ids = model.encode(prompt, params, add_special_tokens=self.add_special_tokens)
        reply = ChatReply(model.name, self, parser, toolbox)
        return Job([prompt_ids], params, reply, parser.markup)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, model_name: str, body: ChatBody, parser: AnswerParser, toolbox: Toolbox
    ) -> None:
        super().__init__(model_name, body, 1)
        self._parser = parser
        self._toolbox = toolbox
        self._num_calls = 0
        self._call_keys = ("function", "arguments")
        self._around_thinking: list[bytes] | None = None
        if body.stream and self._is_uniform:
            content = {"delta": {"content": TEXT_MARK}}
            self._before_text, self._after_text = self._around_text(content)

    def whole(self, texts: Sequence[str]) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        calls: list[Json] = []
        for kind, text in self._parser.push(texts[0], is_last=True):
            if kind == "text":
                message["content"] += text
            elif kind == "thinking":
                message |= _thinking(text)
            elif kind == "call":
                calls.append(self._begin_call(text))
            else:
                outer, inner = self._call_keys
                calls[-1][outer][inner] += text
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return self._whole([{"message": message}]) | self._prompt_ids()

    def first_events(self, index: int) -> bytes:
        return self._chunk(0, {"delta": {"role": "assistant", "content": ""}}, **self._prompt_ids())

    def events(self, index: int, text: str) -> bytes:
        if not text:
            return b""
        if self._is_uniform and self._parser.is_plain:
            return self._before_text + encode_json(text) + self._after_text
        if self._around_thinking and self._parser.passes_as_thinking(text):
            return encode_json(text).join(self._around_thinking)
        return b"".join(map(self._part_event, self._parser.push(text)))

    def last_events(self, index: int, text: str) -> bytes:
        events = b"".join(map(self._part_event, self._parser.push(text, is_last=True)))
        return events + self._chunk(0, {"delta": {}}, is_last=True)

    def _part_event(self, part: Part) -> bytes:
        kind, text = part
        if kind == "text":
            if self._is_uniform:
                return self._before_text + encode_json(text) + self._after_text
            return self._chunk(0, {"delta": {"content": text}})
        if kind == "thinking":
            if not self._is_uniform:
                return self._chunk(0, {"delta": _thinking(text)})
            if self._around_thinking is None:
                self._around_thinking = self._around_text({"delta": _thinking(TEXT_MARK)}, 2)
            return encode_json(text).join(self._around_thinking)
        outer, inner = self._call_keys
        call = self._begin_call(text) if kind == "call" else {outer: {inner: text}}
        return self._chunk(0, {"delta": {"tool_calls": [{"index": self._num_calls - 1, **call}]}})

    def _begin_call(self, name: str) -> Json:
        is_custom = self._toolbox.find(name).takes_free_text
        self._call_keys = ("custom", "input") if is_custom else ("function", "arguments")
        self._num_calls += 1
        outer, inner = self._call_keys
        return {"id": new_id("call_"), "type": outer, outer: {"name": name, inner: ""}}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.generations[0].request.prompt_ids} if self._has_ids else {}

    def _finish_reason(self, index: int) -> str | None:
        reason = super()._finish_reason(index)
        return "tool_calls" if reason == "stop" and self._num_calls else reason

    def _usage(self) -> Json:
        num_thinking = count_thinking_tokens(self._parser, self.generations[0])
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": num_thinking}}


def _thinking(text: str) -> Json:
    """Clients read one name or the other."""
    return {"reasoning_content": text, "reasoning": text}
