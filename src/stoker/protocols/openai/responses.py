"""/v1/responses, with no state: each request brings its whole conversation as input items."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.protocols.body import GenerationBody, token_limit
from stoker.protocols.conversation import Conversation, add_call, add_text, assistant_turn
from stoker.protocols.fields import STATELESS, read_item, type_of, unsupported
from stoker.protocols.job import Job, Json, ServedModel
from stoker.protocols.openai.responses_reply import ResponsesReply
from stoker.protocols.openai.tools import read_toolbox
from stoker.protocols.output_formats import typed_format
from stoker.protocols.toolbox import full_name
from stoker.text.answers.parts import FREE_TEXT_PARAMETER
from stoker.text.images import Attached
from stoker.text.messages import text_of

# Traces of what OpenAI ran on its own side, in a conversation that began there.
_HOSTED_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools")


class _Reasoning(Struct):
    effort: str | None = None


class _Text(Struct):
    format: Json | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any]


class _Thought(Struct):
    content: list[Any] = []
    summary: list[Any] = []


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class _Result(Struct):
    call_id: str
    output: str | list[Any]


class _MoreTools(Struct):
    tools: list[Any]


class ResponsesBody(GenerationBody, kw_only=True):
    own_names: ClassVar[dict[str, str]] = {"prompt": "input", "messages": "input"}

    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Any] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}
    prompt: Any = None
    stop: str | list[str] | None = None
    chat_template_kwargs: Json | None = None

    def prepare(self, model: ServedModel, unused: list[str]) -> Job:
        limit = token_limit("max_output_tokens", self.max_output_tokens)
        params = self.sampling_params(model, limit, self.stop)
        conversation = self._conversation(model, unused)
        prompt = conversation.render(model)
        parser = conversation.parser(model, prompt)
        params = conversation.constrain(model, prompt, params, unused)
        echoed = {
            "model": model.name,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "temperature": params.temperature,
            "top_p": 1.0 if params.top_p is None else params.top_p,
            "text": {"format": (self.text and self.text.format) or {"type": "text"}},
            "tool_choice": self.tool_choice,
            "tools": self.tools,
        }
        reply = ResponsesReply(echoed, parser, conversation.toolbox)
        prompt_ids = conversation.encode(model, prompt, params)
        return Job([prompt_ids], params, reply, parser.markup)

    def _conversation(self, model: ServedModel, unused: list[str]) -> Conversation:
        self._check_options(unused)
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        tools = list(self.tools)
        images: Attached = []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for index, item in enumerate(model.text.inline_images(self.input, "input", images)):
                _add_item(item, f"input[{index}]", messages, tools, unused)
        if not messages:
            raise RequestError("input is empty. Send text, or at least one message.", "input")
        toolbox = read_toolbox(
            tools, self.tool_choice, unused, is_parallel=self.parallel_tool_calls, is_nested=False
        )
        own_format = typed_format(self.text.format if self.text else None, "text.format")
        conversation = Conversation(
            messages=messages,
            images=images,
            toolbox=toolbox,
            output_format=self.output_format(own_format),
        )
        conversation.set_variables(model, self.chat_template_kwargs, unused)
        if self.reasoning and self.reasoning.effort is not None:
            conversation.set_effort(model, self.reasoning.effort, "reasoning.effort", unused)
        return conversation

    def _check_options(self, unused: list[str]) -> None:
        if self.prompt is not None:
            raise unsupported("prompt.id", STATELESS, "A stored prompt")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", what="Including logprobs")
        if self.include:
            unused.append("include")


class InputTokensBody(ResponsesBody, kw_only=True):
    def answer(self, model: ServedModel, unused: list[str]) -> Json:
        count = self._conversation(model, unused).count_tokens(model)
        return {"object": "response.input_tokens", "input_tokens": count}


def _add_item(
    item: Any, where: str, messages: list[Json], tools: list[Any], unused: list[str]
) -> None:
    kind = type_of(item, where, "message")
    if kind == "message":
        message = read_item(item, _Message, where)
        text = text_of(message.content, f"{where}.content")
        if message.role == "assistant":
            add_text(assistant_turn(messages), "content", text)
        else:
            messages.append({"role": message.role, "content": text})
    elif kind == "reasoning":
        thought = read_item(item, _Thought, where)
        if text := text_of(thought.content or thought.summary, f"{where}.content"):
            add_text(assistant_turn(messages), "reasoning_content", text)
    elif kind in ("function_call", "custom_tool_call"):
        call = read_item(item, _Call, where)
        arguments = call.arguments if kind == "function_call" else {FREE_TEXT_PARAMETER: call.input}
        name = full_name(call.name, call.namespace)
        add_call(assistant_turn(messages), call.call_id, name, arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result = read_item(item, _Result, where)
        text = text_of(result.output, f"{where}.output")
        messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
    elif kind == "additional_tools":
        tools += read_item(item, _MoreTools, where).tools
    elif kind in _HOSTED_ITEMS:
        unused.append(f"tools.{kind}")
    else:
        advice = STATELESS if kind == "item_reference" else "Leave it out"
        raise unsupported(where, advice, f"{where}, of the type {quoted(kind)},")
