import json
import random

import pytest

from stoker.text.answers import formats
from stoker.text.answers.parser import AnswerParser

THINK = formats.ThinkingTags("<think>", "</think>")
TYPES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "on": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "version": {"allOf": [{"$ref": "#/$defs/Version"}]},
    "fixed": {"const": "1"},
    "loop": {"$ref": "#/properties/loop"},
}
SCHEMAS = {"f": {"properties": TYPES, "$defs": {"Version": {"enum": ["3.10"]}}}, "g": None}
TRICKY = 'a "b" \\ }{ <c>\n Zürich'
ARGUMENTS = {"s": TRICKY, "n": 1, "deep": {"k": [1.5, None, True]}}
AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
DEEP = json.dumps(ARGUMENTS["deep"])
Q = '<|"|>'
CALL, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

TWO_CALLS = {
    "hermes": (
        formats.HERMES,
        f'<tool_call>\n{{"name": "f", "arguments": {AS_JSON}}}\n</tool_call>\n'
        '<tool_call>{"name": "g"}</tool_call>',
    ),
    "hermes, listed, name last": (
        formats.HERMES,
        f'<tool_call>[{{"arguments": {AS_JSON}, "name": "f"}}, '
        '{"name": "g", "arguments": "{}"}]</tool_call>',
    ),
    "qwen": (
        formats.QWEN_XML,
        f"<tool_call>\n<function=f>\n<parameter=s>\n{TRICKY}\n</parameter>\n<parameter=n>\n1\n"
        f"</parameter>\n<parameter=deep>\n{DEEP}\n</parameter>\n</function>\n</tool_call>\n"
        "<function=g>\n</function>\n</tool_call>",
    ),
    "llama": (
        formats.LLAMA3,
        f'<|python_tag|>{{"name": "f", "parameters": {AS_JSON}}}; '
        '{"type": "function", "name": "g", "parameters": {}}',
    ),
    "mistral, listed": (
        formats.MISTRAL,
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {AS_JSON}, "id": "abcdefghi"}}, '
        '{"name": "g", "arguments": {}}]',
    ),
    "mistral": (
        formats.MISTRAL,
        f"[TOOL_CALLS]f[ARGS]{AS_JSON}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{{}}",
    ),
    "gemma": (
        formats.GEMMA,
        f"<|tool_call>call:f{{s:{Q}{TRICKY}{Q},n:1,deep:{{{Q}k{Q}:[1.5,null,true]}}}}<tool_call|>"
        "<start_function_call>call:g{}<end_function_call>",
    ),
    "deepseek v3": (
        formats.DEEPSEEK_V3,
        f"<｜tool▁calls▁begin｜>{CALL}function{SEP}f\n```json\n{AS_JSON}\n```{END}\n"
        f"{CALL}function{SEP}g\n```json\n{{}}\n```{END}<｜tool▁calls▁end｜>",
    ),
    "deepseek v3.1": (
        formats.DEEPSEEK_V3_1,
        f"<｜tool▁calls▁begin｜>{CALL}f{SEP}{AS_JSON}{END}{CALL}g{SEP}{{}}{END}<｜tool▁calls▁end｜>",
    ),
    "dsml": (
        formats.DEEPSEEK_DSML,
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        f'<｜DSML｜parameter name="s" string="true">{TRICKY}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter>\n'
        f'<｜DSML｜parameter name="deep" string="false">{DEEP}</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜ invoke name="g">\n</｜DSML｜ invoke>\n'
        "</｜DSML｜function_calls>",
    ),
}


def parse_pieces(pieces, calls, **options):
    parser = AnswerParser(THINK, calls, schemas=SCHEMAS, **options)
    parts = []
    for piece in filter(None, pieces):
        parts += [("thinking", piece)] if parser.passes_as_thinking(piece) else parser.push(piece)
    result = {"thinking": "", "text": "", "calls": []}
    for kind, text in parts + parser.push("", is_last=True):
        if kind == "call":
            result["calls"].append([text, ""])
        elif kind == "arguments":
            result["calls"][-1][1] += text
        else:
            result[kind] += text
    return result["thinking"], result["text"], [tuple(call) for call in result["calls"]]


def parse(text, calls=None, **options):
    """The thinking, the text and the calls, which no way of splitting may change."""
    whole = parse_pieces([text], calls, **options)
    assert parse_pieces(text, calls, **options) == whole
    for cut in range(len(text)):
        assert parse_pieces([text[:cut], text[cut:]], calls, **options) == whole
    return whole


def test_hermes_arguments_are_passed_on_as_written():
    text = (
        '<tool_call>{"name": "f", "arguments": {"a": {"id": 42}}}</tool_call>'
        '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    )
    assert parse(text, formats.HERMES) == ("", "", [("f", '{"a": {"id": 42}}'), ("f", "{}")])


@pytest.mark.parametrize("name", TWO_CALLS)
def test_every_format(name):
    calls, markup = TWO_CALLS[name]
    thinking, text, found = parse(f"<think>\nHm <b>\n</think>\n\nOn it.\n{markup}\n", calls)
    assert (thinking, text) == ("Hm <b>", "On it.")
    assert [(name, json.loads(each)) for name, each in found] == [("f", ARGUMENTS), ("g", {})]


@pytest.mark.parametrize("name", TWO_CALLS)
def test_a_call_that_is_cut_off_never_looks_complete(name):
    calls, markup = TWO_CALLS[name]
    for length in range(len(markup)):
        _, text, found = parse_pieces([markup[:length]], calls)
        if not found:
            assert text == markup[:length]
        elif found[0][1] != AS_JSON:
            with pytest.raises(ValueError):
                json.loads(found[0][1])


@pytest.mark.parametrize("name", TWO_CALLS)
def test_garbled_markup_reads_the_same_however_it_is_split(name):
    calls, markup = TWO_CALLS[name]
    draw = random.Random(0)
    for _ in range(100):
        start, end = sorted(draw.sample(range(len(markup)), 2))
        garbled = markup[:start] + draw.choice(["", "]", '"', "<", markup]) + markup[end:]
        assert parse_pieces(garbled, calls) == parse_pieces([garbled], calls)


@pytest.mark.parametrize("name", ["hermes", "qwen", "gemma", "dsml"])
def test_strings_stream_before_they_end(name):
    calls, markup = TWO_CALLS[name]
    parts = AnswerParser(None, calls, schemas=SCHEMAS).push(markup.partition("rich")[0])
    assert [kind for kind, _ in parts] == ["call", "arguments"]
    assert parts[1].text.endswith("Zü")


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (None, "  Use <think> tags. \n"),
        (None, "<thin"),
        (formats.HERMES, "Write <tool_call> and then </tool_call>. "),
        (formats.HERMES, '<tool_call>{"colour": "red"}</tool_call>'),
        (formats.LLAMA3, '{"name": "Ada", "parameters": {}}'),
        (formats.LLAMA3, ' {"answer": 4}'),
        (formats.MISTRAL, "[TOOL_CALLS] is a token"),
    ],
)
def test_what_is_not_markup_stays_text(calls, text):
    assert parse(text, calls) == ("", text, [])


def test_llama_calls_need_no_marker():
    assert parse('{"name": "g", "parameters": {}}', formats.LLAMA3) == ("", "", [("g", "{}")])


def test_a_models_slips_are_mended():
    text = '<tool_call>{"name": "f", "arguments": {"s": "a\nb"}</tool_call> Done'
    assert parse(text, formats.HERMES) == ("", "Done", [("f", '{"s": "a\\nb"}')])
    text = "<tool_call>\n<function=f>\n<parameter=s>\na\n</function>\n</tool_call>"
    assert parse(text, formats.QWEN_XML) == ("", "", [("f", '{"s": "a"}')])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "007", "007"),
        ("s", "  true\n", "  true\n"),
        ("n", "7", 7),
        ("n", "many", "many"),
        ("n", "NaN", "NaN"),
        ("on", "True", True),
        ("maybe", "null", None),
        ("maybe", "7", "7"),
        ("version", "3.10", "3.10"),
        ("fixed", "1", "1"),
        ("loop", "1", 1),
        ("unlisted", "['a']", ["a"]),
    ],
)
def test_the_schema_types_qwens_values(key, text, value):
    markup = f"<function=f><parameter={key}>\n{text}\n</parameter></function>"
    ((_, arguments),) = parse(markup, formats.QWEN_XML)[2]
    assert json.loads(arguments) == {key: value}


def test_thinking():
    assert parse("\nHm.\n</think>\n\nYes. ", starts_in_thinking=True) == ("Hm.", "Yes. ", [])
    assert parse("<think>Never ends") == ("Never ends", "", [])
    call = '<tool_call>{"name": "g"}</tool_call>'
    assert parse(f"<think>{call}</think>No.", formats.HERMES) == (call, "No.", [])


def test_free_text_and_the_limit_on_calls():
    call = '<tool_call>{"name": "g", "arguments": {"input": "a\\nb"}}</tool_call>'
    assert parse(call * 2, formats.HERMES, free_text_tools=["g"])[2] == [("g", "a\nb")] * 2
    assert parse(call * 2, formats.HERMES, max_calls=1) == ("", "", [("g", '{"input": "a\\nb"}')])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<tool_call>{{ call | tojson }}", formats.HERMES),
        ("<tool_call><function={{ name }}><parameter={{ key }}>", formats.QWEN_XML),
        ("<|start_header_id|>ipython", formats.LLAMA3),
        ("[TOOL_CALLS]", formats.MISTRAL),
        ("<|tool_call>call:", formats.GEMMA),
        (f"{CALL}```json", formats.DEEPSEEK_V3),
        (CALL, formats.DEEPSEEK_V3_1),
        ("｜DSML｜", formats.DEEPSEEK_DSML),
        ("<tool_call><arg_key>", None),
    ],
)
def test_the_template_gives_the_format_away(source, expected):
    assert formats.recognise_calls(source) is expected
