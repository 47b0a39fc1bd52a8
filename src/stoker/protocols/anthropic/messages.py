"""/v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker.protocols.anthropic.content import Message, chat_messages
from stoker.protocols.anthropic.reply import MessageReply
from stoker.protocols.body import GenerationBody
from stoker.protocols.conversation import Conversation
from stoker.protocols.fields import type_of
from stoker.protocols.job import Job, Json, ServedModel, encode_json
from stoker.protocols.output_formats import typed_format
from stoker.protocols.toolbox import Tool, Toolbox
from stoker.text.images import Attached


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str = ""
    input_examples: list[Any] = []
    strict: bool = False


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class _OutputConfig(Struct):
    effort: str | None = None
    format: Json | None = None


class _PromptBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Any] = ""
    tools: list[Any] = []
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    chat_template_kwargs: Json | None = None

    def conversation(self, model: ServedModel, unused: list[str]) -> Conversation:
        images: Attached = []
        turns = [
            Message(x.role, model.text.inline_images(x.content, f"messages[{i}].content", images))
            for i, x in enumerate(self.messages)
        ]
        conversation = Conversation(
            messages=chat_messages(self.system, turns, unused),
            images=images,
            toolbox=self._toolbox(unused),
            continue_final_message=self.messages[-1].role == "assistant",
        )
        conversation.set_variables(model, self.chat_template_kwargs, unused)
        config = self.output_config or _OutputConfig()
        own_format = typed_format(config.format, "output_config.format")
        conversation.output_format = self.output_format(own_format)
        dialect = conversation.dialect(model)
        # As in Anthropic's API, a model thinks only when it is asked to.
        is_on = self.thinking.type != "disabled" if self.thinking else config.effort is not None
        if not is_on:
            conversation.set_switches(dialect.effort_variables("none"), "thinking", [])
        elif config.effort is not None:
            conversation.set_effort(model, config.effort, "output_config.effort", unused)
        else:
            switches = dialect.thinking_variables(True) or dialect.effort_variables("high")
            conversation.set_switches(switches, "thinking", [] if dialect.thinking else unused)
        if is_on and self.thinking and self.thinking.budget_tokens is not None:
            conversation.set_budget(
                model, self.thinking.budget_tokens, "thinking.budget_tokens", []
            )
        return conversation

    def _toolbox(self, unused: list[str]) -> Toolbox:
        toolbox = Toolbox(unused)
        for index, entry in enumerate(self.tools):
            where = f"tools[{index}]"
            if type_of(entry, where, "custom") != "custom":
                # Anthropic runs it, or keeps its schema in its own models.
                toolbox.skip_hosted(entry, where, '{"name": ..., "input_schema": {...}}')
                continue
            tool = toolbox.read(entry, _Tool, where)
            examples = [f"Example: {encode_json(each).decode()}" for each in tool.input_examples]
            description = "\n".join([tool.description, *examples])
            toolbox.add(
                Tool(tool.name, description, tool.input_schema, is_strict=tool.strict), where
            )
        if choice := self.tool_choice:
            toolbox.allows_parallel_calls = not choice.disable_parallel_tool_use
            if choice.type == "tool":
                toolbox.force(choice.name)
            else:
                toolbox.choose("required" if choice.type == "any" else choice.type)
        return toolbox


class CountTokensBody(_PromptBody, kw_only=True):
    def answer(self, model: ServedModel, unused: list[str]) -> Json:
        return {"input_tokens": self.conversation(model, unused).count_tokens(model)}


class MessagesBody(_PromptBody, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None

    def prepare(self, model: ServedModel, unused: list[str]) -> Job:
        params = self.sampling_params(model, self.max_tokens, self.stop_sequences)
        conversation = self.conversation(model, unused)
        prompt = conversation.render(model)
        parser = conversation.parser(model, prompt)
        prompt_ids = conversation.encode(model, prompt, params)
        params = conversation.constrain(model, prompt, params, unused)
        reply = MessageReply(model.name, self.max_tokens, parser, conversation.toolbox)
        return Job([prompt_ids], params, reply, parser.markup)
