import dataclasses
import inspect
import math

import numpy as np
import pytest

import stoker
from stoker import ConfigError, KvCacheConfig, RequestError, SamplingParams, SchedulerConfig
from stoker.api.translator import Translator
from stoker.core.config import EngineConfig
from stoker.core.request import Sampler
from stoker.text.model_text import ModelText, TextSource
from tests.support.fake_worker import fake_engine
from tests.support.folders import edit_json


@pytest.fixture
def translate(tmp_path):
    """For a model of 12 tokens, whose EOS is 2, with a context of 64 and steps of 32."""
    edit_json(tmp_path / "config.json", eos_token_id=[2, 999])
    text, info = ModelText(TextSource(str(tmp_path), None)), fake_engine()[0].info

    def run(prompt=(1,), *, copies=1, chunked=True, **options):
        config = EngineConfig(model="fake", enable_chunked_prefill=chunked)
        params = [SamplingParams(**options)] * copies
        groups = Translator(text, config, info).translate([prompt] * copies, params)
        requests = [request for (request,) in groups]
        return requests if copies > 1 else requests[0]

    return run


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (0, 1.5, True, "8")],
        *[("temperature", value) for value in (-0.1, math.nan, math.inf, True, "1", 10**400)],
        ("n", 0),
        ("best_of", 129),
        ("logprobs", 101),
        ("early_stopping", "sometimes"),
        *[("logit_bias", value) for value in ({"1": 1}, {1: 101}, [1])],
        ("embedding_bias", [math.nan]),
        ("bad", [""]),
        ("bad_token_ids", [[-1]]),
        ("logits_processor", [1]),
        ("guided_decoding", {"regex": "a"}),
        ("top_p", 1.1),
        ("top_k", -2),
        ("min_p", -1),
        ("min_tokens", 33),
        ("seed", 2**64),
        ("repetition_penalty", 0),
        ("presence_penalty", 2.5),
        ("frequency_penalty", math.nan),
        *[("stop", value) for value in ([""], [1], 7, ["a"] * 65)],
        *[("stop_token_ids", value) for value in ([-1], [True], 28)],
        ("ignore_eos", "no"),
    ],
)
def test_bad_sampling_values_are_named(name, value):
    with pytest.raises(RequestError, match=name) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: EngineConfig(model=""), "model"),
        (lambda: EngineConfig(model="m", dtype="int8"), "bfloat16"),
        (lambda: EngineConfig(model="m", device="gpu"), "cuda:N"),
        (lambda: EngineConfig(model="m", quantization="int3"), "fp8"),
        (lambda: EngineConfig(model="m", max_batch_size=0), "max_batch_size"),
        (lambda: EngineConfig(model="m", kv_cache_config={}), "KvCacheConfig"),
        (lambda: KvCacheConfig(free_gpu_memory_fraction=0), "free_gpu_memory_fraction"),
        (lambda: KvCacheConfig(free_gpu_memory_fraction=math.nan), "free_gpu_memory_fraction"),
        (lambda: KvCacheConfig(tokens_per_block=24), "power of two"),
        (lambda: SchedulerConfig(capacity_scheduler_policy="fifo"), "max_utilization"),
    ],
)
def test_bad_engine_settings_are_named(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


def test_llm_takes_every_engine_setting_with_its_default():
    parameters = inspect.signature(stoker.LLM).parameters
    for field in dataclasses.fields(EngineConfig):
        if field.name in ("server_role", "kv_transfer_timeout_ms"):  # They are a server's.
            continue
        default = parameters[field.name].default
        assert field.default is dataclasses.MISSING or default == field.default


def test_every_public_name_resolves():
    assert all(getattr(stoker, name) for name in stoker.__all__)
    assert not hasattr(stoker, "EngineConfig")


@pytest.mark.parametrize(
    "options",
    [{}, {"seed": 0}, {"temperature": 0, "top_p": 0.5}, {"top_k": 1}, {"temperature": 1e-30}],
)
def test_greedy(translate, options):
    assert translate(**options).sampler == Sampler()


def test_any_sampling_option_turns_sampling_on(translate):
    assert translate(top_p=0.5, seed=-1).sampler == Sampler(1.0, top_p=0.5, seed=2**64 - 1)
    assert translate(top_k=10**30, seed=1).sampler == Sampler(1.0, seed=1)


def test_unseeded_requests_get_seeds_of_their_own(translate):
    assert len({request.sampler.seed for request in translate(temperature=1, copies=9)}) == 9


def test_stop_ids(translate):
    assert translate(stop_token_ids=[5, 2]).stop_ids == [5, 2]
    assert translate(stop_token_ids=[5], ignore_eos=True).stop_ids == [5]
    assert translate(end_id=7).stop_ids == [7]
    assert translate(end_id=-1).stop_ids == []


def test_lengths_are_cut_to_the_context(translate):
    request = translate([1] * 60, max_tokens=10**30, min_tokens=10**20)
    assert (request.max_tokens, request.sampler.min_tokens) == (4, 4)


def test_prompts_are_copied_as_plain_integers(translate):
    prompt = [1, 2]
    assert translate(prompt).prompt_ids is not prompt
    assert [type(i) for i in translate(list(np.arange(2))).prompt_ids] == [int, int]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "empty"),
        ([1] * 64, {}, "64 tokens"),
        ([1] * 33, {"chunked": False}, "chunked prefill is off"),
        ([12], {}, "outside this model's vocabulary"),
        ([-1], {"copies": 2}, "Prompt 0: .* -1"),
        ([1.0], {}, "not a token id"),
        ([True], {}, "not a token id"),
        ([1], {"stop_token_ids": [12]}, "stop_token_ids holds"),
        ([1], {"stop": "a"}, "needs a tokenizer"),
    ],
)
def test_requests_that_the_model_cannot_take(translate, prompt, options, cause):
    with pytest.raises(RequestError, match=cause):
        translate(prompt, **options)
