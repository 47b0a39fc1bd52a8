"""The kernels inside the engine, with the padding and fixed addresses that graphs bring."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs

from tests.support.kernels import DEVICE, make_ops

# isort: split
from stoker import LoraConfig, LoRARequest, SpeculativeConfig
from stoker.api.adapters import resolve_adapter
from stoker.checkpoint.manifest import seal
from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.errors import ConfigError
from stoker.core.request import Beams, Request, Sampler
from stoker.core.rules import Rules
from stoker.core.scores import Detail
from stoker.engine.loop import Engine
from stoker.ops.cuda import attention, linear
from stoker.ops.cuda.kernel_cache import target_of
from stoker.ops.cuda.tactics import Tactic, Tactics, read_table, user_table_path, write_table
from stoker.ops.reference import ReferenceOps, StepSize
from stoker.text.images import read_image_reader
from stoker.tools import tune
from stoker.tools.build import run as build
from stoker.worker import runner
from stoker.worker.startup import load_worker
from tests.support.adapters import save_adapter
from tests.support.fake_worker import Transcript
from tests.support.families import CONFIGS, save_random_model
from tests.support.folders import edit_json
from tests.support.graphs import ReplayedCalls
from tests.support.logits import worker_logits
from tests.support.vision import IMAGE_ID, random_picture, save_vision_model


@pytest.fixture
def config(tiny_llama, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(runner, "Graphs", ReplayedCalls)
    cache = KvCacheConfig(max_tokens=4096, tokens_per_block=8)
    limits = {"max_batch_size": 4, "max_num_tokens": 24, "kv_cache_config": cache}
    return EngineConfig(model=str(tiny_llama), dtype="float32", device=DEVICE.type, **limits)


def kernel_ops(device, dtype):
    return make_ops(dtype)


def generate(config, ops):
    random = np.random.default_rng(0)
    sampler = Sampler(temperature=0.9, top_p=0.8, repetition_penalty=1.3, seed=7)
    shapes = [(30, 5, Sampler()), (1, 3, sampler), (9, 2, Sampler()), (5, 4, sampler)]
    engine = Engine(load_worker(config, ops), config)
    engine.submit(
        Request(i, random.integers(256, size=length).tolist(), max_tokens, options)
        for i, (length, max_tokens, options) in enumerate(shapes)
    )
    tokens = []
    while engine.has_work:
        deltas = engine.step()
        tokens += zip(deltas.request_ids, deltas.token_ids, strict=True)
    return sorted(tokens, key=lambda pair: pair[0])


def test_padded_steps_give_the_references_tokens(config):
    tokens = generate(config, kernel_ops)
    assert len(tokens) == 14
    assert tokens == generate(config, ReferenceOps)


# Between them, these launch every kernel in each of the ways that a family can ask for.
@pytest.mark.parametrize(
    "name",
    "gemma2 bloom nemotron deepseek-v3 gpt-oss llama4 gemma4-shared qwen3.5-moe".split(),  # noqa: SIM905
)
def test_other_families_give_the_references_logits(config, name, tmp_path, monkeypatch):
    # The interpreter's time goes by programs, of which one row's own tactic has many.
    monkeypatch.setattr(linear, "default_tactic", lambda *_: Tactic("skinny", 16, 128, 64))
    save_random_model(CONFIGS[name], tmp_path)
    config, ids = replace(config, model=str(tmp_path), max_batch_size=1), list(range(5, 20))
    got, wanted = (
        worker_logits(load_worker(config, ops), ids, last=2) for ops in (kernel_ops, ReferenceOps)
    )
    torch.testing.assert_close(got, wanted, atol=2e-2, rtol=0)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/gpu captures real graphs")
@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *((name, None) for name in CONFIGS),
        *(("mixtral", name) for name in ("fp8", "fp8_pc_pt", "int4_wo", "mxfp4", "nvfp4")),
        ("deepseek-v3", "fp8"),
        ("qwen3.5-moe", "int4_wo"),
    ],
)
def test_a_whole_step_fits_in_a_graph(config, name, quantization, tmp_path):
    """A capture fails if the host would wait for the device."""
    CONFIGS[name].save_pretrained(tmp_path)
    changes = {"model": str(tmp_path), "load_format": "dummy", "quantization": quantization}
    config = replace(config, max_batch_size=1, max_num_tokens=2, **changes)
    graphs = load_worker(config, kernel_ops).runner._graphs
    assert (StepSize(1, 1, False), False) in graphs and (StepSize(2, 1, True), False) in graphs


def test_padded_steps_with_an_image(config, byte_llama, tmp_path):
    save_vision_model("qwen2_5_vl", tmp_path, byte_llama)
    attached = [(random_picture(0, 24, 16), "image")]
    prompt = read_image_reader(tmp_path).attach([5, IMAGE_ID, 6], attached, 64)
    config = replace(config, model=str(tmp_path))

    def run(ops):
        engine = Engine(load_worker(config, ops), config)
        requests = [Request(0, list(prompt), 3, images=prompt.images), Request(1, list(prompt), 3)]
        return Transcript(engine).run(requests).tokens

    tokens = run(kernel_ops)
    assert tokens == run(ReferenceOps) and tokens[0] != tokens[1]


def steer(config, ops):
    """Tokens and logprobs from steps in which the host has a say."""
    rules = Rules(bad_ids=[[i] for i in range(0, 256, 2)])
    engine = Engine(load_worker(config, ops), config)
    engine.submit(
        [
            Request(0, list(range(11)), 2, prompt_detail=Detail(1), output_detail=Detail(1)),
            Request(1, [5, 6, 7], 3, rules=rules, prompt_detail=Detail()),
            Request(2, [9] * 3, 3, beams=Beams(2, 2, 1.0, False), output_detail=Detail()),
        ]
    )
    tokens, logprobs = [], []
    while engine.has_work:
        deltas = engine.step()
        tokens += zip(deltas.request_ids, deltas.token_ids, strict=True)
        logprobs += [score.logprob for each in deltas.scores for score in each.scores]
    return tokens, logprobs


def test_steered_steps_give_the_references_tokens_and_scores(config):
    (tokens, logprobs), wanted = steer(config, kernel_ops), steer(config, ReferenceOps)
    assert (len(tokens), len(logprobs)) == (8, 19)
    assert sorted(tokens) == sorted(wanted[0])
    assert logprobs == pytest.approx(wanted[1], abs=2e-2)


@pytest.mark.parametrize("is_eagle", [True, False])
def test_padded_steps_with_drafts_and_adapters(config, tiny_llama, tmp_path, free_drafts, is_eagle):
    """The draft model is the target itself. EAGLE's weights, and its target's, are random."""
    strong = {"lora_alpha": 64, "target_modules": ["v_proj", "up_proj"]}  # For any random weights.
    save_adapter(tiny_llama, tmp_path / "lora", seed=0, **strong)
    speculation = SpeculativeConfig(draft_model=tiny_llama, max_draft_len=2)
    if is_eagle:
        sizes = json.loads((tiny_llama / "config.json").read_text()) | {"num_hidden_layers": 1}
        edit_json(tmp_path / "config.json", **sizes)
        speculation = SpeculativeConfig(
            mode="eagle", draft_model=tmp_path, max_draft_len=2, tree_width=2
        )
    lora = LoraConfig(max_loras=1, max_lora_rank=4, lora_target_modules=["v_proj", "up_proj"])
    config = replace(config, lora_config=lora, load_format="dummy" if is_eagle else "auto")
    adapter = resolve_adapter(LoRARequest("a", 1, tmp_path / "lora"), lora)

    def run(config, ops):
        engine = Engine(load_worker(config, ops), config)
        requests = [Request(0, [4, 5], 4, adapter=adapter), Request(1, [4, 5], 2)]
        return Transcript(engine).run(requests).tokens, engine.stats()

    tokens, stats = run(replace(config, speculative_config=speculation), kernel_ops)
    assert tokens == run(config, ReferenceOps)[0] and tokens[0][:2] != tokens[1]
    assert stats.total_drafted_tokens >= 2


def test_the_tuner_keeps_the_fastest_tactic_that_is_right(config, monkeypatch, caplog):
    slow, fast, wrong = (Tactic("gemv", 1, n, 64) for n in (128, 64, 32))
    pace, used, captured = {slow: 9.0, fast: 8.0, wrong: 7.0}, [], {}
    run_linear = linear.run_linear

    def spoiled(gpu, tactic, *args):
        used.append(tactic)
        return run_linear(gpu, tactic, *args) * (1.1 if tactic == wrong else 1)

    class Stopwatch(ReplayedCalls):
        def capture(self, key, work):
            used.clear()
            super().capture(key, work)
            captured[key] = list(used)

        def time_ms(self, key, replays):
            return sum(pace.get(tactic, 0.0) for tactic in captured[key]) + 4

    monkeypatch.setattr(tune, "Graphs", Stopwatch)
    monkeypatch.setattr(tune, "_FINALISTS", 1)
    monkeypatch.setattr(linear, "run_linear", spoiled)
    monkeypatch.setattr(linear, "candidate_tactics", lambda *_: list(pace))
    monkeypatch.setattr(
        attention, "decode_candidates", lambda *a: [attention.default_decode_tactic(*a)]
    )
    worker = load_worker(config, kernel_ops)
    tuner = tune.Tuner(worker.runner, worker.runner.ops)
    head = linear.site_of(worker.runner.model.head, worker.runner.ops.dtype)
    contests = [
        c for c in tuner.contests() if c.site.startswith("prompt") or (c.site, c.rows) == (head, 1)
    ]

    with caplog.at_level(logging.WARNING):
        sites = tuner.run(contests, lambda: None)

    assert sites[head] == [(1, fast)]
    assert len(sites) == 2
    assert f"{wrong} is off by" in caplog.text


def test_the_tuner_checks_the_experts_tactics(config, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "Graphs", ReplayedCalls)
    monkeypatch.setattr(tune.Tuner, "_time", lambda _, __, tactic: tactic.block_k / tactic.block_n)
    save_random_model(CONFIGS["mixtral"], tmp_path)
    worker = load_worker(replace(config, model=str(tmp_path)), kernel_ops)
    tuner = tune.Tuner(worker.runner, worker.runner.ops)
    with pytest.raises(ConfigError, match=r"No site has 'moe' .* experts linear"):
        tuner.contests("moe")
    contest = tuner.contests("experts")[0]
    contest.tactics = contest.tactics[0], contest.tactics[-1]
    assert tuner.run([contest], lambda: None) == {contest.site: [(1, contest.tactics[1])]}


def test_timing_one_tactic_does_not_spoil_the_check_of_the_next(config, monkeypatch):
    monkeypatch.setattr(tune, "Graphs", ReplayedCalls)
    worker = load_worker(config, kernel_ops)
    contests = tune.Tuner(worker.runner, worker.runner.ops).contests()
    contest = next(c for c in contests if c.site.endswith("to-norm") and c.rows == 16)
    with torch.inference_mode():
        measure_error = contest.prepare_check()
        contest.workloads[0]()()
        assert measure_error() < 1e-4


@pytest.mark.parametrize("num_pages", [1, 5, 40])
def test_the_tuner_keeps_within_a_cache_with_fewer_pages_than_slots(config, monkeypatch, num_pages):
    monkeypatch.setattr(tune, "Graphs", ReplayedCalls)
    cache = KvCacheConfig(max_tokens=8 * num_pages, tokens_per_block=8)
    config = replace(config, kv_cache_config=cache, max_batch_size=64, max_num_tokens=64)
    runner = load_worker(replace(config, max_seq_len=None), kernel_ops).runner
    contests = tune.Tuner(runner, runner.ops).contests()
    assert max(c.rows for c in contests if c.site.startswith("decode")) == max(num_pages // 2, 1)
    with torch.inference_mode():
        for stage in (stage for contest in contests for stage in contest.workloads):
            stage()
            assert 0 <= runner.tables.pages.min() <= runner.tables.pages.max() < num_pages


def test_a_users_table_overrides_the_shipped_one_and_a_damaged_one_is_ignored(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    card, site = "NVIDIA H100 80GB HBM3", "linear 6144x4096 bfloat16"
    shipped, small, large = Tactics(card).find(site, 1), Tactic("small"), Tactic("large", 128)
    path = user_table_path(card)
    write_table(path, {site: [(16, small), (64, large)]})

    assert read_table(path) == {site: [(16, small), (64, large)]}
    assert [Tactics(card).find(site, n) for n in (1, 16, 17, 999)] == [small, small, large, None]
    path.write_text("{")
    assert Tactics(card).find(site, 1) == shipped
    assert str(path) in caplog.text


def test_packed_layers_and_a_narrow_cache_give_the_references_logits(config, byte_llama):
    cache = replace(config.kv_cache_config, dtype="int8")
    config = replace(config, model=str(byte_llama), quantization="int4_wo", kv_cache_config=cache)
    ours, theirs = (
        worker_logits(load_worker(config, ops), list(range(9)), 1)
        for ops in (kernel_ops, ReferenceOps)
    )
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)


def test_an_engine_keeps_tuned_tactics_for_its_own_card_alone(config, tmp_path, monkeypatch):
    def start_tuner(started):
        worker = load_worker(replace(config, model=started.model, max_num_tokens=1), kernel_ops)
        tuner = tune.Tuner(worker.runner, worker.runner.ops)
        contests = [c for c in tuner.contests() if "int4" in c.site and "to-norm" in c.site][:1]
        contests[0].tactics = contests[0].tactics[-1:]
        tuner.contests = lambda: contests
        chosen.update({contests[0].site: [(1, contests[0].tactics[0])]})
        return tuner

    chosen = {}
    monkeypatch.setattr(tune, "start_tuner", start_tuner)
    monkeypatch.setattr(tune, "Graphs", ReplayedCalls)
    monkeypatch.setattr(tune.Tuner, "_time", lambda *_: 1.0)
    manifest = build.build_engine(
        replace(config, quantization="int4_wo", device="cpu"), tmp_path, build.BuildOptions()
    )
    manifest.target = target_of(make_ops(torch.float32).gpu)
    seal(tmp_path, manifest, None)
    build._write_tactics(tmp_path, DEVICE, tunes=True)
    for target, is_used in [
        (manifest.target, True),
        (structs.replace(manifest.target, gpu="X"), False),
    ]:
        manifest.target = target
        seal(tmp_path, manifest, None)
        sites = load_worker(
            replace(config, model=str(tmp_path)), kernel_ops
        ).runner.ops.tactics.sites
        assert (chosen.items() <= sites.items()) == is_used
