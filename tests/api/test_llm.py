import copy
import pickle
import subprocess
import sys

import pytest

from stoker import LLM, KvCacheConfig, RequestError, SamplingParams
from tests.support.folders import edit_json, edited_copy
from tests.support.texts import COMMA, FOX, FOX_11, QUESTION, prepend_bos, save_foxes_model


@pytest.fixture(scope="module")
def llm(smollm):
    cache = KvCacheConfig(tokens_per_block=8, max_tokens=512)
    idle = {"backend": "pytorch", "guided_decoding_backend": "xgrammar", "max_beam_width": 2}
    with LLM(smollm, dtype="float32", max_seq_len=128, kv_cache_config=cache, **idle) as llm:
        yield llm


def complete(llm, prompt, **options):
    """The output, which must be the same whole and streamed."""
    params = SamplingParams(**options)
    whole = llm.generate_async(prompt, params)
    stream = llm.generate_async(prompt, params, streaming=True)
    text = "".join(result.outputs[0].text_diff for result in stream)
    output = whole.result().outputs[0]
    assert (text, repr(stream.outputs[0])) == (output.text, repr(output))
    return output


def test_text_and_ids_give_the_same_and_share_a_prefix(llm):
    params = SamplingParams(max_tokens=11)
    by_text = llm.generate(FOX, params)
    (by_ids,) = llm.generate([by_text.prompt_token_ids], params)
    assert by_text.outputs[0].text == by_ids.outputs[0].text == FOX_11
    assert (by_text.prompt, by_ids.prompt, by_ids.cached_tokens) == (FOX, None, 16)


def test_results_pickle_and_copy_without_their_engine(llm):
    result = llm.generate(FOX, SamplingParams(max_tokens=11, logprobs=1), use_tqdm=False)
    saved = pickle.dumps(result)
    assert len(saved) < 5000
    for kept in (pickle.loads(saved), copy.deepcopy(result)):
        assert (kept.prompt, kept.finished, kept.outputs[0].text) == (FOX, True, FOX_11)
        assert kept.outputs[0].logprobs == result.outputs[0].logprobs


def test_chat(llm):
    result = llm.chat(QUESTION)
    output = result.outputs[0]
    assert len(result.prompt_token_ids) == 37
    assert (output.text, output.finish_reason) == ("The capital of France is Paris.", "stop")
    listed = llm.chat([QUESTION, QUESTION], SamplingParams(max_tokens=2))
    assert [result.outputs[0].text for result in listed] == ["The capital"] * 2


def test_the_tokenizer_answers_as_transformers_does(llm, smollm):
    from transformers import AutoTokenizer

    ours, theirs = llm.tokenizer, AutoTokenizer.from_pretrained(smollm)
    ids = ours.encode(text := "Zürich 東京<|im_end|> x")
    assert (ids, ours.eos_token_id) == (theirs.encode(text), theirs.eos_token_id)
    for skips in (False, True):
        assert ours.decode(ids, skips) == theirs.decode(ids, skip_special_tokens=skips)
    for options in ({"return_dict": False}, {"tokenize": False, "add_generation_prompt": True}):
        wanted = theirs.apply_chat_template(QUESTION, **options)
        assert ours.apply_chat_template(QUESTION, **options) == wanted
    with pytest.raises(RequestError, match="only a list or a string"):
        ours.apply_chat_template(QUESTION, return_tensors="pt")


def test_stop_strings_and_ids(llm):
    output = complete(llm, FOX, stop=["le, gr"])
    assert (output.text, output.finish_reason) == (" blue wha", "stop")
    assert (len(output.token_ids), output.stop_reason) == (4, "le, gr")
    assert complete(llm, FOX, stop=",", max_tokens=3).finish_reason == "stop"
    output = complete(llm, FOX, stop_token_ids=[COMMA])
    assert (output.text, output.token_ids[-1], output.stop_reason) == (" blue whale", COMMA, COMMA)


def test_seeds(llm):
    params = [SamplingParams(max_tokens=8, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    first, again, other = (r.outputs[0].token_ids for r in llm.generate(["Once"] * 3, params))
    assert first == again != other


def test_several_eos_ids_one_bos_and_the_edge_of_the_context(smollm, tmp_path):
    edit_json(edited_copy(smollm, tmp_path) / "generation_config.json", eos_token_id=[2, COMMA])
    prepend_bos(tmp_path)
    with LLM(tmp_path, dtype="float32", max_seq_len=32) as llm:
        one = SamplingParams(max_tokens=1)
        ids = llm.generate(FOX, one).prompt_token_ids
        assert (ids[0], len(ids)) == (1, 22)
        fox = ids[1:]
        assert llm.generate(fox, one).prompt_token_ids == fox

        output = complete(llm, fox)
        assert (output.text, output.finish_reason) == (" blue whale", "stop")
        assert (len(output.token_ids), output.stop_reason) == (3, None)
        for max_tokens in (11, 12, None):
            output = complete(llm, fox, max_tokens=max_tokens, ignore_eos=True)
            assert (output.text, output.finish_reason) == (FOX_11, "length")
        with pytest.raises(RequestError, match="context length is 32"):
            llm.generate([5] * 32)


def test_leading_spaces_and_ids_that_name_no_token(tmp_path):
    with LLM(save_foxes_model(tmp_path), max_seq_len=64) as llm:
        assert complete(llm, "red").text == " foxes run"
        assert complete(llm, "red", detokenize=False).text == ""
        output = complete(llm, [9], max_tokens=3)
        assert (output.text, output.token_ids) == ("", [10, 11, 12])


def test_a_script_needs_no_main_guard_and_no_shutdown(tiny_llama, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from stoker import LLM, SamplingParams\n"
        "llm = LLM(sys.argv[1], skip_tokenizer_init=True, device='cpu')\n"
        "print(len(llm.generate([[1, 2]], SamplingParams(max_tokens=8))[0].outputs[0].token_ids))\n"
        "print({'aiohttp', 'zmq', 'transformers'} & set(sys.modules))\n"
        "llm.generate_async([1], SamplingParams(max_tokens=None))\n"
    )
    done = subprocess.run(
        [sys.executable, script, tiny_llama], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "8\nset()\n")
    assert "KV cache" in done.stderr
    assert "Traceback" not in done.stderr
