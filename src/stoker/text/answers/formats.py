"""How each family marks its tool calls and its thinking, and how a template gives that away."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker.text.answers import harmony, json_calls, tagged_calls
from stoker.text.answers.gemma_calls import GEMMA_QUOTES, read_gemma
from stoker.text.answers.json_calls import DEEPSEEK_CALL, DEEPSEEK_SECTION, DEEPSEEK_SEPARATOR
from stoker.text.answers.parts import PartWriter
from stoker.text.answers.scanner import Scanner, Waits
from stoker.text.answers.tagged_calls import DSML_INVOKE, QWEN_FUNCTION, dsml

_DEEPSEEK_CALL_END = "<｜tool▁call▁end｜>"
_DEEPSEEK_SECTION_END = "<｜tool▁calls▁end｜>"
_DSML_SECTIONS = ("function_calls>", "tool_calls>", "calls>")

Calls = list[tuple[str, str]]  # Each has a name, and arguments as JSON.


@dataclass(frozen=True)
class ThinkingTags:
    opener: str
    closer: str


class CallFrame(NamedTuple):
    """Calls as a grammar enforces them. ARGUMENTS is always JSON, which every reader takes."""

    opener: str
    lead: str
    call: str  # With NAME and ARGUMENTS.
    between: str
    closer: str

    def write(self, calls: Calls) -> str:
        before, _, after = self.call.partition("ARGUMENTS")
        each = (before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.opener + self.lead + self.between.join(each) + self.closer


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    frame: CallFrame
    read: Callable[[Scanner, PartWriter, str], Waits[None]] | None
    openers: tuple[str, ...]
    closers: tuple[str, ...] = ()  # Dropped, once there has been a call.
    inner_markup: tuple[str, ...] = ()
    may_start_bare: bool = False  # A call at the start of the answer needs no opener.
    answer_lead: str = ""  # If there is one, an answer is either that and text, or one call.


_NAMED_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'


def _each_in_tags(opener: str, call: str, closer: str, gap: str = "") -> CallFrame:
    return CallFrame(opener, gap, call, gap.join(["", closer, opener, ""]), gap + closer)


def _deepseek(call: str, gap: str) -> CallFormat:
    between = _DEEPSEEK_CALL_END + gap + DEEPSEEK_CALL
    closers = (_DEEPSEEK_CALL_END, _DEEPSEEK_SECTION_END)
    return CallFormat(
        frame=CallFrame(DEEPSEEK_SECTION, DEEPSEEK_CALL, call, between, "".join(closers)),
        read=json_calls.read_deepseek,
        openers=(DEEPSEEK_SECTION, DEEPSEEK_CALL),
        closers=closers,
        inner_markup=(DEEPSEEK_SEPARATOR,),
    )


HERMES = CallFormat(
    frame=_each_in_tags("<tool_call>", _NAMED_OBJECT, "</tool_call>", "\n"),
    read=json_calls.read_objects,
    openers=("<tool_call>",),
    closers=("</tool_call>",),
)
QWEN_XML = CallFormat(
    frame=HERMES.frame,
    read=tagged_calls.read_qwen,
    openers=("<tool_call>", QWEN_FUNCTION),
    closers=("</function>", "</tool_call>"),
    inner_markup=("<parameter=", "</parameter>"),
)
LLAMA3 = CallFormat(
    frame=CallFrame("", "", '{"name": "NAME", "parameters": ARGUMENTS}', "; ", ""),
    read=json_calls.read_llama,
    openers=("<|python_tag|>",),
    may_start_bare=True,
)
MISTRAL = CallFormat(
    frame=CallFrame("[TOOL_CALLS]", "[", _NAMED_OBJECT, ", ", "]"),
    read=json_calls.read_mistral,
    openers=("[TOOL_CALLS]",),
    inner_markup=("[ARGS]", "[CALL_ID]"),
)
MISTRAL_ARGS = replace(MISTRAL, frame=_each_in_tags("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", ""))
GEMMA = CallFormat(
    frame=_each_in_tags("<|tool_call>", "call:NAMEARGUMENTS", "<tool_call|>"),
    read=read_gemma,
    openers=("<|tool_call>", "<start_function_call>"),
    closers=("<tool_call|>", "<end_function_call>"),
    inner_markup=GEMMA_QUOTES,
)
FUNCTION_GEMMA = replace(
    GEMMA, frame=_each_in_tags("<start_function_call>", GEMMA.frame.call, "<end_function_call>")
)
DEEPSEEK_V3 = _deepseek(f"function{DEEPSEEK_SEPARATOR}NAME\n```json\nARGUMENTS\n```", "\n")
DEEPSEEK_V3_1 = _deepseek(f"NAME{DEEPSEEK_SEPARATOR}ARGUMENTS", "")
DEEPSEEK_DSML = CallFormat(
    frame=CallFrame(
        "<｜DSML｜",
        "function_calls>\n",
        '<｜DSML｜invoke name="NAME">\nARGUMENTS\n</｜DSML｜invoke>\n',
        "",
        "</｜DSML｜function_calls>",
    ),
    read=tagged_calls.read_dsml,
    openers=(*dsml(*_DSML_SECTIONS), *DSML_INVOKE),
    closers=dsml("/invoke>", *(f"/{section}" for section in _DSML_SECTIONS)),
)
HARMONY = CallFormat(
    frame=CallFrame(
        harmony.START,
        "",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        "",
        "",
    ),
    read=None,  # Calls are messages like the rest.
    openers=(),
    answer_lead=f"{harmony.START}{harmony.CHANNEL}final{harmony.MESSAGE}",
)
HARMONY_THINKING = ThinkingTags(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END)

# The first whose signs are all in a template's source is its format.
_SIGNS: tuple[tuple[tuple[str, ...], CallFormat | None], ...] = (
    ((harmony.CHANNEL, harmony.MESSAGE), HARMONY),
    (("｜DSML｜",), DEEPSEEK_DSML),
    ((DEEPSEEK_CALL, "```json"), DEEPSEEK_V3),
    ((DEEPSEEK_CALL,), DEEPSEEK_V3_1),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL_ARGS),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<|tool_call>",), GEMMA),
    (("<start_function_call>",), FUNCTION_GEMMA),
    (("<tool_call>", QWEN_FUNCTION, "<parameter="), QWEN_XML),
    (("<tool_call>", "<arg_key>"), None),  # GLM's, which only looks like Hermes.
    (("<tool_call>",), HERMES),
    (("<|start_header_id|>", "ipython"), LLAMA3),
)
_THINKING_TAGS = (
    ThinkingTags("[THINK]", "[/THINK]"),
    ThinkingTags("<|channel>thought", "<channel|>"),
    ThinkingTags("<think>", "</think>"),
)


def recognise_calls(template_source: str) -> CallFormat | None:
    for signs, call_format in _SIGNS:
        if all(sign in template_source for sign in signs):
            return call_format
    return None


def recognise_thinking(template_source: str) -> ThinkingTags | None:
    if recognise_calls(template_source) is HARMONY:
        return HARMONY_THINKING
    for tags in _THINKING_TAGS:
        if tags.closer in template_source or tags.opener in template_source:
            return tags
    return None
