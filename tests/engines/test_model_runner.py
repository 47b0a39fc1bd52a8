from types import SimpleNamespace

import pytest
import torch

from stoker import ConfigError, ModelRunner, RequestError
from tests.support.commands import stoker
from tests.support.oracle import load_oracle, oracle_logits

PROMPTS = [torch.tensor([5, 9, 200], dtype=torch.int32), torch.arange(20, 27)]


@pytest.fixture(scope="module")
def runner(tiny_llama, tmp_path_factory):
    engine = tmp_path_factory.mktemp("engine")
    stoker("build", "--checkpoint_dir", tiny_llama, "--output_dir", engine, "--device", "cpu")
    options = {
        "rank": 0,
        "lora_dir": None,
        "max_output_len": 8,
        "max_tokens_in_paged_kv_cache": 512,
    }
    with ModelRunner.from_dir(engine, dtype="float32", device="cpu", **options) as runner:
        yield runner


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return load_oracle(tiny_llama)


def continued(oracle, prompt, **settings):
    return oracle.generate(prompt[None].long(), max_new_tokens=6, do_sample=False, **settings)


def test_ids_are_prompt_then_output_then_padding(runner, oracle):
    first, second = (continued(oracle, prompt)[0].tolist() for prompt in PROMPTS)
    ids = runner.generate(PROMPTS, max_new_tokens=6, end_id=-1, pad_id=0)
    assert ids.tolist() == [[[*first, 0, 0, 0, 0]], [second]]

    end_id = second[9]
    config = SimpleNamespace(
        end_id=end_id,
        pad_id=0,
        max_new_tokens=6,
        top_k=1,
        top_p=0.0,
        num_beams=1,
        stop_words_list=None,
        top_p_decay=None,
        length_penalty=1.0,
    )
    outputs = runner.generate(PROMPTS[1:], config, return_dict=True, output_sequence_lengths=True)
    assert outputs["output_ids"].tolist() == [[second[:9]]]
    assert outputs["sequence_lengths"].tolist() == [[9]]


def test_word_lists_apply_to_their_own_prompts(runner, oracle):
    first, second = (continued(oracle, prompt)[0].tolist() for prompt in PROMPTS)
    lists = {"stop_words_list": [[[first[4]]], []], "bad_words_list": [[], [second[7:9]]]}
    outputs = runner.generate(PROMPTS, max_new_tokens=6, return_dict=True, **lists)
    assert outputs["sequence_lengths"].tolist() == [[5], [13]]
    expected = continued(oracle, PROMPTS[1], bad_words_ids=[second[7:9]])
    assert outputs["output_ids"][1].tolist() == expected.tolist() != [second]


def test_logits_and_log_probs(runner, oracle):
    wishes = {
        "gather_context_logits": True,
        "output_generation_logits": True,
        "output_log_probs": True,
    }
    outputs = runner.generate(PROMPTS, max_new_tokens=4, return_dict=True, **wishes)
    ids = outputs["output_ids"][1, 0].tolist()
    logits = oracle_logits(oracle, ids[:-1])
    ours = torch.cat([outputs["context_logits"][1][:-1], outputs["generation_logits"][1, 0]])
    torch.testing.assert_close(ours, logits, atol=1e-3, rtol=0)
    total = logits.log_softmax(1)[range(6, 10), ids[7:]].sum()
    assert outputs["cum_log_probs"][1, 0].item() == pytest.approx(total.item(), abs=1e-3)


def test_beams_are_transformers_beams(runner, oracle):
    expected = continued(oracle, PROMPTS[0], num_beams=3, num_return_sequences=3)
    assert (
        runner.generate(PROMPTS[:1], max_new_tokens=6, num_beams=3)[0].tolist() == expected.tolist()
    )


def test_streaming_ends_with_the_whole_result(runner):
    settings = {"max_new_tokens": 5, "top_k": 20, "random_seed": 3}
    *_, last = runner.generate(PROMPTS, streaming=True, **settings)
    assert torch.equal(last, runner.generate(PROMPTS, **settings))
    assert not torch.equal(last, runner.generate(PROMPTS, max_new_tokens=5))


def test_what_it_cannot_do_is_refused_by_name(runner, tiny_llama):
    with pytest.raises(RequestError, match="prompt_table"):
        runner.generate(PROMPTS, prompt_table=torch.ones(2, 2))
    with pytest.raises(RequestError, match="lora_uids"):
        runner.generate(PROMPTS, lora_uids=["0", "-1"])
    with pytest.raises(ConfigError, match="rank"):
        ModelRunner.from_dir(tiny_llama, rank=1)
    with pytest.raises(ConfigError, match="debug_mode"):
        ModelRunner.from_dir(tiny_llama, debug_mode=True)
