"""gpt-oss's format: its answers, its history, and grammars over a model that draws at random."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stoker import LLM
from stoker.protocols.job import ServedModel
from stoker.protocols.openai.chat import ChatBody
from stoker.text.answers import formats
from stoker.text.answers.parser import AnswerParser
from tests.support.texts import save_successor_weights

SPECIAL = [
    f"<|{x}|>" for x in ("start", "end", "channel", "message", "constrain", "call", "return")
]
THOUGHT = "<|channel|>analysis<|message|>Hm, a < b.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# With the published template's habits: it shows one call of a message, and no later system text.
TEMPLATE = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort }} {{ tools | tojson }}<|end|>
{%- for m in messages %}
{%- if m.tool_calls %}
{%- if m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}
{%- if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>
{{- m.content or m.thinking }}<|end|>{% endif -%}
<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|call|>
{%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- elif m.role in ('user', 'tool') or loop.first %}<|start|>{{ m.role }}<|message|>
{{- m.content }}<|end|>
{%- endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
SCHEMA = {"properties": {"on": {"const": 1}}, "required": ["on"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
JSON = {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"type": "object"}}}
HI = [{"role": "user", "content": "Hi"}]


def parse(pieces, **options):
    parser = AnswerParser(formats.HARMONY_THINKING, formats.HARMONY, **options)
    parts, joined = [], {}
    for piece in filter(None, pieces):
        parts += [("thinking", piece)] if parser.passes_as_thinking(piece) else parser.push(piece)
    for kind, text in parts + parser.push("", is_last=True):
        joined[kind] = joined.get(kind, "") + text
    return joined


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}It is 4.", {"thinking": "Hm, a < b.", "text": "It is 4."}),
        (
            f'{THOUGHT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"a": 1}}',
            {"thinking": "Hm, a < b.", "call": "f", "arguments": '{"a": 1}'},
        ),
        (
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant to=functions.a.b"
            "<|channel|>commentary json<|message|><|call|>",
            {"text": "Looking.", "call": "a.b", "arguments": "{}"},
        ),
        (
            f"{THOUGHT}<|channel|>analysis to=python code<|message|>1 + 1<|call|>",
            {"thinking": "Hm, a < b.\n\n1 + 1"},
        ),
        (f"{THOUGHT}<|channel|>fin", {"thinking": "Hm, a < b."}),
        ("No channel at all.", {"text": "No channel at all."}),
    ],
)
def test_an_answer_reads_the_same_however_it_is_split(text, expected):
    splits = [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]
    assert all(parse(pieces, schemas={"f": None}) == expected for pieces in splits)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Whatever came before, it would like to end a message."""
    folder, alphabet = tmp_path_factory.mktemp("harmony"), pre_tokenizers.ByteLevel.alphabet()
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(sorted(alphabet))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_successor_weights(folder, [257] * 320, eos_id=262, num_heads=5)
    with LLM(folder, max_seq_len=1024) as llm:
        yield llm


def prepare(llm, **fields):
    return ChatBody(**{"messages": HI} | fields).prepare(
        ServedModel.of("m", llm._text, llm.info), []
    )


def answer(llm, seed, **fields):
    bias = {"261": 30, "262": 30}  # So that free text soon ends.
    job = prepare(llm, seed=seed, skip_special_tokens=False, logit_bias=bias, **fields)
    (output,) = llm.generate(job.prompts[0], job.params, use_tqdm=False).outputs
    assert output.finish_reason == "stop"
    return job.reply._message(job.reply._answers[0], output.text)


def test_grammars_keep_to_the_channels(llm):
    def arguments(message):
        return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]

    assert json.loads(answer(llm, 0, response_format=JSON)["content"]) == {"on": 1}
    assert arguments(answer(llm, 0, tools=TOOLS, tool_choice="required")) == [{"on": 1}]
    for more in ({}, {"response_format": JSON}):
        messages = [answer(llm, seed, tools=TOOLS, **more) for seed in range(6)]
        assert {json.dumps(arguments(each)) for each in messages} == {"[]", '[{"on": 1}]'}
        assert not any("<|" in (each["content"] or "") for each in messages)
    begun = [*HI, {"role": "assistant", "content": "Here: "}]
    continued = answer(llm, 0, response_format=JSON, messages=begun, continue_final_message=True)
    assert json.loads(continued["content"]) == {"on": 1}


def test_the_history_keeps_every_call_thought_and_instruction(llm):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    messages = [
        *HI,
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "fg"),
        {"role": "system", "content": "Be brief."},
    ]
    job = prepare(llm, messages=messages, reasoning_effort="xhigh")
    assert llm._text.tokenizer.decode(job.prompts[0]) == (
        "<|start|>system<|message|>Reasoning: high null<|end|><|start|>user<|message|>Hi<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>"
        "<|start|>assistant to=functions.f<|call|><|start|>tool<|message|>F<|end|>"
        "<|start|>assistant to=functions.g<|call|><|start|>tool<|message|>G\n\nBe brief.<|end|>"
        "<|start|>assistant"
    )
    assert set(llm._text.eos_ids) == {261, 262}
