"""How each family marks its tool calls and its thinking, and how a template gives that away."""

from collections.abc import Callable
from dataclasses import dataclass

from stoker.text.answers import json_calls, tagged_calls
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


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    read: Callable[[Scanner, PartWriter, str], Waits[None]]
    openers: tuple[str, ...]
    closers: tuple[str, ...] = ()  # Dropped, once there has been a call.
    inner_markup: tuple[str, ...] = ()
    may_start_bare: bool = False  # A call at the start of the answer needs no opener.
    write: Callable[[Calls], str] | None = None  # For templates that cannot show calls themselves.


def _write_hermes(calls: Calls) -> str:
    return "\n".join(
        f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        for name, arguments in calls
    )


def _deepseek(body: str, between: str) -> CallFormat:
    def write(calls: Calls) -> str:
        each = (DEEPSEEK_CALL + body.format(*call) + _DEEPSEEK_CALL_END for call in calls)
        return DEEPSEEK_SECTION + between.join(each) + _DEEPSEEK_SECTION_END

    return CallFormat(
        read=json_calls.read_deepseek,
        openers=(DEEPSEEK_SECTION, DEEPSEEK_CALL),
        closers=(_DEEPSEEK_CALL_END, _DEEPSEEK_SECTION_END),
        inner_markup=(DEEPSEEK_SEPARATOR,),
        write=write,
    )


HERMES = CallFormat(
    read=json_calls.read_objects,
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    write=_write_hermes,
)
QWEN_XML = CallFormat(
    read=tagged_calls.read_qwen,
    openers=("<tool_call>", QWEN_FUNCTION),
    closers=("</function>", "</tool_call>"),
    inner_markup=("<parameter=", "</parameter>"),
)
LLAMA3 = CallFormat(read=json_calls.read_llama, openers=("<|python_tag|>",), may_start_bare=True)
MISTRAL = CallFormat(
    read=json_calls.read_mistral, openers=("[TOOL_CALLS]",), inner_markup=("[ARGS]", "[CALL_ID]")
)
GEMMA = CallFormat(
    read=read_gemma,
    openers=("<|tool_call>", "<start_function_call>"),
    closers=("<tool_call|>", "<end_function_call>"),
    inner_markup=GEMMA_QUOTES,
)
DEEPSEEK_V3 = _deepseek("function" + DEEPSEEK_SEPARATOR + "{}\n```json\n{}\n```", "\n")
DEEPSEEK_V3_1 = _deepseek("{}" + DEEPSEEK_SEPARATOR + "{}", "")
DEEPSEEK_DSML = CallFormat(
    read=tagged_calls.read_dsml,
    openers=(*dsml(*_DSML_SECTIONS), *DSML_INVOKE),
    closers=dsml("/invoke>", *(f"/{section}" for section in _DSML_SECTIONS)),
)

# The first whose signs are all in a template's source is its format.
_SIGNS: tuple[tuple[tuple[str, ...], CallFormat | None], ...] = (
    (("｜DSML｜",), DEEPSEEK_DSML),
    ((DEEPSEEK_CALL, "```json"), DEEPSEEK_V3),
    ((DEEPSEEK_CALL,), DEEPSEEK_V3_1),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<|tool_call>",), GEMMA),
    (("<start_function_call>",), GEMMA),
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
    for tags in _THINKING_TAGS:
        if tags.closer in template_source or tags.opener in template_source:
            return tags
    return None
