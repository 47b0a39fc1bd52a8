"""The grammar of an answer that has to call a tool, or whose calls have to fit their schemas."""

import re
from collections.abc import Callable, Mapping
from time import monotonic

from stoker.core.checks import quoted
from stoker.core.constraints import Grammar
from stoker.core.errors import RequestError
from stoker.core.schemas import Schema
from stoker.guides.grammars import Part, combine, grammar_of, json_part, literal
from stoker.guides.schemas import outlined
from stoker.protocols.output_formats import OutputFormat
from stoker.protocols.toolbox import Tool, Toolbox
from stoker.text.answers.formats import CallFormat

_BARE_CALL = r'/\s*\{\s*"(name|type)"(?s:.*)/'
_MENDING_SECONDS = 10  # For finding the tools that are at fault.


def call_grammar(
    toolbox: Toolbox,
    call_format: CallFormat,
    special_ids: Mapping[str, int],
    answer: OutputFormat | None,
) -> Grammar:
    """Unless a call is forced, the model may give `answer` instead, or else write any text."""
    frame, lead = call_format.frame, call_format.answer_lead
    atoms = _speller("".join(frame) + lead, special_ids)

    def spelled(text: str) -> str:
        return " ".join(atoms(text))

    parts, calls = {}, []
    before, _, after = frame.call.partition("ARGUMENTS")
    for index, (name, tool) in enumerate(toolbox.callable_tools.items()):
        parts[f"tool{index}"] = _part_of(tool)
        calls.append(f"{spelled(before.replace('NAME', name))} @tool{index} {spelled(after)}")
    is_parallel = toolbox.allows_parallel_calls and not lead
    more = f"({spelled(frame.between)} call)*" if is_parallel else ""
    rules = [
        f"calls: {spelled(frame.lead)} call {more} {spelled(frame.closer)}",
        f"call: {' | '.join(calls)}",
    ]
    opener = atoms(frame.opener)
    if toolbox.must_call:
        rules.append(f"start: {' '.join(opener)} calls")
    elif answer is not None:
        parts["answer"] = answer.part
        rules.append(f"start: {spelled(lead)} @answer | {' '.join(opener)} calls")
    elif lead:
        rules += [f"start: {spelled(lead)} TEXT | {' '.join(opener)} calls", "TEXT: /(?s:.*)/"]
    else:
        rules += _after_any_text(call_format, opener)
    lark, field = "\n".join(rules), "tools" if answer is None else f"{answer.name} or tools"
    deadline = monotonic() + _MENDING_SECONDS
    try:
        return combine(lark, parts, field)
    except RequestError:
        if answer is not None:
            grammar_of(answer.part, answer.name)
        if monotonic() > deadline:
            raise
    named = enumerate(toolbox.callable_tools.items())
    return combine(lark, parts | _mended({f"tool{i}": each for i, each in named}, deadline), field)


def _mended(tools: dict[str, tuple[str, Tool]], deadline: float) -> dict[str, Part]:
    """New parts for those whose schemas do not compile, which are found by halving."""
    if len(tools) == 1:
        return {key: _enforceable_part(*each) for key, each in tools.items()}
    mended, keys = dict[str, Part](), list(tools)
    for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
        try:
            if monotonic() < deadline:
                parts = {key: _part_of(tools[key][1]) for key in half}
                combine("start: " + " | ".join(f"@{key}" for key in half), parts, "tools")
        except RequestError:
            mended |= _mended({key: tools[key] for key in half}, deadline)
    return mended


def _part_of(tool: Tool) -> Part:
    return json_part(_schema_of(tool), is_exact=tool.is_strict)


def _schema_of(tool: Tool) -> Schema:
    return {"type": "object", **(tool.parameters or {"additionalProperties": False})}


def _enforceable_part(name: str, tool: Tool) -> Part:
    """A tool that is not strict keeps as much of its schema as compiles."""
    schema = _schema_of(tool)
    for each in (schema, outlined(schema) | {"type": "object"}):
        try:
            grammar_of(part := json_part(each, is_exact=tool.is_strict), "Its schema")
        except RequestError as error:
            if tool.is_strict:
                raise RequestError(f"The tool {quoted(name)} is strict. {error}", "tools") from None
        else:
            return part
    return json_part({"type": "object"})


def answer_grammar(lead: str, special_ids: Mapping[str, int], answer: OutputFormat) -> Grammar:
    rule = " ".join(["start:", *_speller(lead, special_ids)(lead), "@answer"])
    return combine(rule, {"answer": answer.part}, answer.name)


def _speller(markup: str, special_ids: Mapping[str, int]) -> Callable[[str], list[str]]:
    """Text never matches a special token, so those in `markup` are named by id."""
    specials = sorted((each for each in special_ids if each in markup), key=len, reverse=True)
    splitter = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")
    return lambda text: [
        f"<[{special_ids[piece]}]>" if piece in specials else literal(piece)
        for piece in splitter.split(text)
        if piece
    ]


def _after_any_text(call_format: CallFormat, atoms: list[str]) -> list[str]:
    """The text holds nothing that the parser would take for a call, unchecked."""
    opener = call_format.frame.opener
    openers = " | ".join(map(literal, filter(None, (opener, *call_format.openers))))
    text = f"TEXT: /(?s:.*)/ & ~(/(?s:.*)/ ({openers}) /(?s:.*)/)"
    if not opener:
        return ["start: TEXT | calls", f"{text} & ~{_BARE_CALL}"]
    for index, atom in enumerate(atoms):
        if atom.startswith("<["):  # Whatever comes before it is just text.
            return [f"start: TEXT ({' '.join(atoms[index:])} calls)?", text]
    return ["start: TEXT | opened calls", text, f"opened[lazy]: TEXT {literal(opener)}"]
