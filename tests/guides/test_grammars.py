"""Whatever a model draws under the masks, the parser reads a valid answer from it."""

import json
import random
import threading
from typing import Literal

import numpy as np
import pytest
from pydantic import UUID4, BaseModel, ConfigDict, Field, SecretStr
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from stoker import (
    LLM,
    GuidedDecodingParams,
    OutputError,
    RequestError,
    SamplingParams,
    ThinkingParams,
)
from stoker.core.request import Request
from stoker.core.rules import Rules, Thinking
from stoker.guides import compiler, masks, slow_lane
from stoker.guides.grammars import grammar_of, json_part
from stoker.guides.guide import Guide
from stoker.guides.masks import MaskBuilder
from stoker.protocols.call_grammar import call_grammar
from stoker.protocols.toolbox import Tool, Toolbox
from stoker.text.answers import formats
from stoker.text.answers.parser import AnswerParser
from stoker.text.tokenizer import load_tokenizer

FORMATS = {
    name: each
    for name, each in vars(formats).items()
    if isinstance(each, formats.CallFormat) and each is not formats.HARMONY  # It has its own file.
}
MARKUP = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "｜DSML｜"),
    *("<|tool_call>", "<tool_call|>", "<start_function_call>", "<end_function_call>"),
    *formats.DEEPSEEK_V3.openers,
    *formats.DEEPSEEK_V3.closers,
    *formats.DEEPSEEK_V3.inner_markup,
]
SCHEMA = {
    "type": "object",
    "properties": {"s": {"type": "string", "maxLength": 3}, "on": {"type": "boolean"}},
    "required": ["s", "on"],
    "additionalProperties": False,
}
EOS = 256


def is_valid(text):
    value = json.loads(text)
    return list(value) == ["s", "on"] and len(value["s"]) <= 3 and isinstance(value["on"], bool)


class Model:
    """Draws at random among the tokens that a guide allows."""

    def __init__(self, folder, markup_kind):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<eos>"])
        if markup_kind != "spelled":
            backend.add_tokens([AddedToken(x, special=markup_kind == "special") for x in MARKUP])
        backend.save(str(folder / "tokenizer.json"))
        self.folder, self.tokenizer = str(folder), load_tokenizer(folder)
        self.size = self.tokenizer.vocab_size
        self.compiler = compiler.Compiler(self.size)

    def write(self, grammar, seed, wish="", thinking=None):
        """It writes `wish` for as long as that is allowed."""
        rules = Rules(
            grammar=grammar and grammar.source, thinking=thinking, tokenizer_folder=self.folder
        )
        self.compiler.hold([Request(0, [1], stop_ids=[EOS], rules=rules)])
        (request,), _ = self.compiler.release(20)
        guide, rng, ids = Guide(request, self.size), random.Random(seed), []
        wished, builder = self.tokenizer.encode(wish), MaskBuilder(self.size)
        while EOS not in ids:
            bits = np.unpackbits(
                masks_of(builder, [guide], self.size).view(np.uint8), bitorder="little"
            )
            allowed = np.flatnonzero(bits).tolist()
            assert guide.error is None and max(allowed) < self.size and len(ids) < 3000
            if wished and wished[0] in allowed:
                ids.append(wished.pop(0))
            else:
                wished = []
                ids.append(EOS if EOS in allowed and rng.random() < 0.6 else rng.choice(allowed))
            guide.push(ids[-1])
        return self.tokenizer.decode(ids[:-1])


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("vocabulary"), request.param)


def toolbox_of(mode):
    toolbox = Toolbox([])
    for name in ("get", "get_all"):
        toolbox.add(Tool(name, parameters=SCHEMA, is_strict=True), "tools")
    toolbox.choose(mode)
    return toolbox


def calls_in(text, call_format):
    parser = AnswerParser(None, call_format, schemas=dict.fromkeys(("get", "get_all"), SCHEMA))
    parts = parser.push(text, is_last=True)
    names, arguments = ([p.text for p in parts if p.kind == kind] for kind in ("call", "arguments"))
    assert len(names) == len(arguments) and all(map(is_valid, arguments)), text
    return names, "".join(part.text for part in parts if part.kind == "text")


@pytest.mark.parametrize("name", FORMATS)
def test_forced_and_strict_calls_are_valid_in_every_format(model, name):
    call_format = FORMATS[name]
    frame, special_ids = call_format.frame, model.tokenizer.special_ids

    def answers(toolbox, wish=""):
        grammar = call_grammar(toolbox, call_format, special_ids, None)
        return [calls_in(model.write(grammar, seed, wish), call_format) for seed in range(8)]

    required = answers(toolbox_of("required"))
    assert all(names and not text for names, text in required)
    two = frame.write([(each, '{"s": "", "on": true}') for each in ("get", "get_all")])
    assert answers(toolbox_of("required"), f"{two}<eos>")[0] == (["get", "get_all"], "")

    named = toolbox_of("auto")
    named.force("get_all")
    assert answers(named) == [(["get_all"], "")] * 8

    preamble = "Let me see." if frame.opener else ""
    wrong = preamble + frame.write([("get", '{"s": 1}')])
    assert all(
        names[0] == "get" and text == preamble for names, text in answers(toolbox_of("auto"), wrong)
    )
    assert answers(toolbox_of("auto"), "No need.<eos>")[0] == ([], "No need.")


@pytest.mark.parametrize(
    ("name", "wish"),
    [
        ("QWEN_XML", "<function=get><parameter=on>7</parameter></function>"),
        ("LLAMA3", '<|python_tag|>{"name": "get", "parameters": {}}'),
        ("DEEPSEEK_V3_1", "<｜tool▁call▁begin｜>get<｜tool▁sep｜>{}"),
    ],
)
def test_a_strict_tool_cannot_be_called_by_another_opener(model, name, wish):
    grammar = call_grammar(toolbox_of("auto"), FORMATS[name], model.tokenizer.special_ids, None)
    assert calls_in(model.write(grammar, 0, f"So {wish}<eos>"), FORMATS[name])[0] == []


@pytest.mark.parametrize("is_open", [False, True])
def test_a_grammar_starts_after_the_thinking(model, is_open):
    grammar = grammar_of(json_part(SCHEMA), "schema")
    opening = "" if is_open else "<think>"
    for budget, wish, thought in [
        (None, "Hm {.</think>\nNo", "Hm {.</think>\n"),
        (None, "Hm<eos>", None),  # It cannot end before the answer.
        (4, "Hm, well, now", "Hm, "),
        (0, "Hm", ""),
    ]:
        thinking = Thinking("<think>", "</think>", is_open, 40 if thought is None else budget)
        text = model.write(grammar, 0, opening + wish, thinking)
        # The pieces of a spelled-out opener count against a budget.
        if thought is not None and (is_open or not budget or model.size > EOS + 1):
            assert text.startswith(opening + thought + ("" if budget is None else "</think>"))
        assert is_valid(text.rpartition("</think>")[2])
    if not is_open:
        assert is_valid(model.write(grammar, 0, '{"s', Thinking("<think>", "</think>", False, 4)))


def test_a_budget_alone_touches_only_thinking(model):
    thinking = Thinking("<think>", "</think>", False, 3)
    assert model.write(None, 0, "<b>no thought<eos>", thinking) == "<b>no thought"
    assert model.write(None, 0, "<think>abcdef", thinking).startswith("<think>abc</think>")


def test_a_tag_whose_token_the_model_lacks_is_spelled_out(tmp_path):
    model = Model(tmp_path, "added")
    model.size, model.compiler = EOS + 1, compiler.Compiler(EOS + 1)
    assert model.write(None, 0, "", Thinking("<think>", "</think>", True, 0)).startswith("</think>")
    with pytest.raises(RequestError, match="closer"):
        ThinkingParams(closer="\ud800")


@pytest.fixture(scope="module")
def llm(scripted):
    with LLM(scripted, max_seq_len=256) as llm:
        yield llm


def answer(llm, **options):
    (output,) = llm.generate("1", SamplingParams(max_tokens=200, **options), use_tqdm=False).outputs
    assert output.finish_reason == "stop"
    return output.text


def test_a_grammar_wins_over_whatever_would_spoil_its_output(llm):
    a, b = llm._text.tokenizer.encode("ab")
    text = answer(
        llm,
        guided_decoding=GuidedDecodingParams(regex="[ab]{3}c"),
        stop="b",
        stop_token_ids=[a],
        logit_bias={a: 100},
        bad="c",
        min_tokens=50,
        ignore_eos=True,
        include_stop_str_in_output=True,
    )
    assert text == "bbbc"
    with pytest.raises(OutputError, match="stop id"):
        answer(llm, guided_decoding=GuidedDecodingParams(choice=["b"]), stop_token_ids=[b])


def test_no_stop_id_slips_in_before_the_answer(llm):
    ids = llm._text.tokenizer.encode("\n<think></think><|end|>")
    line_break, opener, closer, end = ids
    spent = ThinkingParams(budget=0, is_open=True)

    def stopping_at(token, thinking):
        options = {"stop_token_ids": [token], "logit_bias": {token: 100}, "thinking": thinking}
        return answer(llm, guided_decoding=GuidedDecodingParams(choice=["yes"]), **options)

    assert stopping_at(line_break, spent) == stopping_at(opener, ThinkingParams()) == "yes"
    with pytest.raises(OutputError, match="stop id"):
        stopping_at(closer, spent)
    any_token_first = GuidedDecodingParams(grammar='start: <[*]> "yes"')
    assert answer(llm, guided_decoding=any_token_first, logit_bias={end: 100}).endswith("yes")


def test_any_character_can_be_in_a_choice(llm):
    text = "".join(map(chr, range(128))) + "\u2028😀"
    assert answer(llm, guided_decoding=GuidedDecodingParams(choice=[text])) == text


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (r'root ::= "d\u00e9cembre \U0001F600\u0022" [\u0410-\u0410]', 'décembre 😀"\u0410'),
        (r'root ::= "\\u00e9"', r"\u00e9"),
        ('root ::= start\nstart ::= "a"', "a"),
        ('start ::= "start" # start', "start"),
        (r'root ::= "\uD83D\uDE00" # \U12345678', "😀"),
        ('?start: "a"', "a"),
    ],
)
def test_grammars_as_people_write_them(llm, grammar, text):
    assert answer(llm, guided_decoding=GuidedDecodingParams(grammar=grammar)) == text


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Owner(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: UUID4
    format: SecretStr = Field(max_length=2)
    pet: Cat | Dog = Field(discriminator="kind")


def test_what_pydantic_describes_it_accepts(model):
    schema = Owner.model_json_schema()
    for pet in schema["$defs"].values():
        pet["additionalProperties"] = False
    grammar = grammar_of(json_part(schema), "json")
    owners = [Owner.model_validate_json(model.write(grammar, seed)) for seed in range(8)]
    assert {owner.pet.kind for owner in owners} == {"cat", "dog"}


class Pair(BaseModel):
    kind: Literal["pair"] = "pair"
    other: "Cat | Pair" = Field(discriminator="kind")


def test_a_union_may_hold_itself(model):
    schema = Pair.model_json_schema()
    wish = '{"kind":"pair","other":{"kind":"pair","other":{"kind":"cat"}}}'
    assert model.write(grammar_of(json_part(schema), "json"), 0, wish).startswith(wish)
    assert schema == Pair.model_json_schema()


@pytest.mark.parametrize(
    "field",
    [
        {"type": "string", "pattern": "^(?!a)b$"},
        {"type": "integer", "minimum": -(2**63)},
        {"type": "dict"},
        {"$ref": "#/$defs/missing"},
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(model, field):
    def grammar_with(is_strict):
        toolbox, schema = toolbox_of("required"), {"properties": {"x": field}, "required": ["x"]}
        toolbox.add(Tool("odd", parameters=schema, is_strict=is_strict), "tools")
        toolbox.allows_parallel_calls = False
        return call_grammar(toolbox, formats.HERMES, model.tokenizer.special_ids, None)

    wish = '<tool_call>\n{"name": "get", "arguments": {}'
    assert calls_in(model.write(grammar_with(False), 0, wish), formats.HERMES)[0] == ["get"]
    with pytest.raises(RequestError, match="The tool 'odd' is strict"):
        grammar_with(True)


def test_a_schemas_own_options_keep_the_limit_on_white_space(llm):
    schema = {"type": "array", "maxItems": 0, "x-guidance": {"lenient": True}}
    (space,) = llm._text.tokenizer.encode(" ")
    text = answer(llm, guided_decoding=GuidedDecodingParams(json=schema), logit_bias={space: 100})
    assert text == f"[{' ' * 32}]"


def nested_rule(index):
    return f"{'(' * 25}r{index}{')' * 25}\nr{index}:"


def chain_of_definitions(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 7}}}


def test_a_large_grammar_that_passes_its_trial_is_enforced(llm):
    wanted = GuidedDecodingParams(json=chain_of_definitions(150))
    assert answer(llm, guided_decoding=wanted).strip() == "7"


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "string", "format": "isbn"}}, 'isbn.*"x-guidance": {"lenient": true}'),
        ({"json": "{"}, "cannot be read"),
        ({"json": {"enum": ["x" * 2**20]}}, "larger than 1 MiB"),
        ({"json": {"const": float("nan")}}, "as JSON"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "\ud800"}, "cannot be read"),
        ({"choice": ["\ud800"]}, "as JSON"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'root ::= "a"\n' * 5000}, "4096 rules"),
        ({"json": chain_of_definitions(20_000)}, "too deeply"),
        ({"grammar": "start: " + "".join(f"r{i}\nr{i}: " for i in range(50_000))}, "too deeply"),
        ({"grammar": "start:" + "".join(map(nested_rule, range(240))) + '"a"'}, "too deeply"),
        ({"json": chain_of_definitions(200) | {"$ref": "#/$defs/missing"}}, "missing"),
        ({"regex": "a", "json_object": True}, "exactly one"),
    ],
)
def test_a_bad_grammar_is_refused(llm, wanted, cause):
    with pytest.raises(RequestError, match=cause):
        answer(llm, guided_decoding=GuidedDecodingParams(**wanted))


def test_a_slow_grammar_delays_nobody_and_can_be_cancelled(llm, monkeypatch):
    may_finish, build = threading.Event(), compiler._matcher

    def slowly(vocabulary, grammar):
        assert "slow" not in grammar or may_finish.wait(60)
        return build(vocabulary, grammar)

    monkeypatch.setattr(compiler, "_matcher", slowly)
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["slow"]))
    slow, abandoned = (llm.generate_async("1", params) for _ in range(2))
    assert answer(llm, guided_decoding=GuidedDecodingParams(choice=["quick"])) == "quick"
    abandoned.abort()
    assert abandoned.result().outputs[0].finish_reason == "cancelled"
    assert not slow.finished
    may_finish.set()
    assert slow.result().outputs[0].text == "slow"


def test_a_grammar_with_slow_masks_sits_out_while_others_run(llm, monkeypatch):
    def options(name):
        wanted = GuidedDecodingParams(regex=f"(?P<{name}>[a-z]{{12}})")
        return {"guided_decoding": wanted, "temperature": 5, "seed": 1}

    expected = answer(llm, **options("quick"))
    asked, may_finish, start = threading.Event(), threading.Event(), slow_lane.SlowLane.start

    class Held:
        def __init__(self, matcher):
            self.matcher = matcher

        def compute_bitmask(self):
            asked.set()
            assert may_finish.wait(60)
            return self.matcher.compute_bitmask()

    monkeypatch.setattr(slow_lane.SlowLane, "start", lambda *a: start(*a[:2], Held(a[2]), a[3]))
    monkeypatch.setattr(masks, "_BATCHES_BETWEEN_SEARCHES", 0)
    with monkeypatch.context() as every_mask_is_slow:
        every_mask_is_slow.setattr(masks, "SLOW_SECONDS", -1)
        every_mask_is_slow.setattr(slow_lane, "SLOW_SECONDS", -1)
        slow = llm.generate_async("1", SamplingParams(**options("slow")))
        assert asked.wait(60)
    assert answer(llm, **options("quick")) == expected and not slow.finished
    may_finish.set()
    assert slow.result().outputs[0].text == expected


def test_a_grammar_leaves_the_slow_lane_and_stays_longer_each_time():
    pace, terms = slow_lane.Pace(), []
    for _ in range(4):
        pace.note(1.0)
        pace.note(1.0)
        terms.append(0)
        while pace.is_slow:
            pace.note(1e-4)
            terms[-1] += 1
    assert terms == [32, 256, 2048, 2048]


def test_a_pause_of_the_host_is_not_blamed_on_a_grammar(model, monkeypatch):
    rules = Rules(grammar=grammar_of(json_part({}), "schema").source, tokenizer_folder=model.folder)
    model.compiler.hold([Request(0, [1], stop_ids=[EOS], rules=rules)])
    (request,), _ = model.compiler.release(20)
    guides, request.rules.compiled.pace = (
        [Guide(request, model.size) for _ in range(3)],
        slow_lane.Pace(),
    )
    for guide in guides:
        guide.next_mask = None
    wall, cpu = iter([0, 0.005, 0.010, 0.030]), iter([0, 0.011])
    monkeypatch.setattr(masks, "perf_counter", wall.__next__)
    monkeypatch.setattr(masks, "thread_time", cpu.__next__)
    masks_of(MaskBuilder(model.size), guides, model.size)
    assert not any(guide.is_slow for guide in guides) and next(cpu, None) is None


def test_masks_are_the_same_alone_shared_and_built_in_parallel(model, monkeypatch):
    grammar = grammar_of(json_part(SCHEMA), "schema")
    rules = Rules(grammar=grammar.source, tokenizer_folder=model.folder)
    model.compiler.hold([Request(0, [1], stop_ids=[EOS], rules=rules)])
    (request,), _ = model.compiler.release(20)
    ids, guides = model.tokenizer.encode('{"s": "abc", "on": false}'), []
    for length in [*range(len(ids) + 1)] * 2:
        guides.append(Guide(request, model.size))
        for token in ids[:length]:
            guides[-1].push(token)
    builder = MaskBuilder(model.size)
    alone = np.concatenate([masks_of(builder, [guide], model.size) for guide in guides])
    kept, picks = builder.build(guides, np.full_like(alone, -1))
    assert np.array_equal(kept[picks], alone) and 8 < len(kept) <= len(guides) // 2 + 1
    monkeypatch.setattr(masks, "_POOL_SECONDS", 0)
    kept, picks = builder.build(guides, np.full_like(alone, -1))
    assert np.array_equal(kept[picks], alone) and len(kept) > len(guides) - 3


def masks_of(builder, guides, vocab_size):
    room = np.empty((len(guides), masks.mask_words(vocab_size)), np.int32)
    kept, picks = builder.build(guides, room)
    return kept[picks]
