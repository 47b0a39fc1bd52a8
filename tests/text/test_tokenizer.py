import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from stoker import ModelError, RequestError
from stoker.text.model_text import ModelText, TextSource
from stoker.text.tokenizer import load_tokenizer
from tests.support.folders import edit_json, edited_copy
from tests.support.texts import FOX, QUESTION, prepend_bos

TEXTS = [
    FOX,
    "  two  spaces\r\n\ttab 12345 don't",
    "Zürich 北京 👩‍👩‍👧 e\u0301",
    "a<|endoftext|>b <|im_end|>",
    "long " * 600,
]


def model_text(folder):
    return ModelText(TextSource.resolve(str(folder)))


@pytest.mark.parametrize("model", ["smollm", "pythia", "gpt2"])
def test_ids_equal_transformers(model, request):
    folder = request.getfixturevalue(model)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    expected = [theirs.encode(text) for text in TEXTS]
    assert [ours.encode(text) for text in TEXTS] == expected
    assert ours.encode_batch(TEXTS) == expected
    assert theirs.eos_token_id in model_text(folder).eos_ids


def test_bos_is_added_to_text_but_not_twice_to_chat(smollm, tmp_path):
    prepend_bos(edited_copy(smollm, tmp_path))
    text = model_text(tmp_path)
    _, ids = text.encode_chat(QUESTION)
    assert (len(ids), ids[:3]) == (37, [1, 9690, 198])
    assert text.tokenizer.encode("The capital of France is") == [1, 504, 3575, 282, 4649, 314]


def test_saved_truncation_and_padding_do_not_apply(smollm, tmp_path):
    path = str(edited_copy(smollm, tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(path)
    assert len(load_tokenizer(tmp_path).encode(FOX)) == 21


def test_tokens_added_only_in_the_config(smollm, tmp_path):
    path = edited_copy(smollm, tmp_path) / "tokenizer_config.json"
    added = json.loads(path.read_text())["added_tokens_decoder"]
    edit_json(path, added_tokens_decoder=added | {"49152": {"content": "<x>", "special": True}})
    ids = load_tokenizer(tmp_path).encode("a<x>")
    assert ids == AutoTokenizer.from_pretrained(tmp_path).encode("a<x>") == [81, 49152]


def test_vocab_and_merges_without_tokenizer_json(gpt2, tmp_path):
    tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json")).model.save(str(tmp_path))
    assert load_tokenizer(tmp_path).encode_batch(TEXTS) == load_tokenizer(gpt2).encode_batch(TEXTS)


def test_eos_ids_join_the_generation_config_and_the_tokenizer(smollm, tmp_path):
    edit_json(edited_copy(smollm, tmp_path) / "generation_config.json", eos_token_id=[28, 7])
    assert model_text(tmp_path).eos_ids == (28, 7, 2)
    edit_json(tmp_path / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(ModelError, match="eos_token_id in"):
        model_text(tmp_path)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ModelError, match=r"tokenizer\.json is damaged"):
        load_tokenizer(tmp_path)


def test_a_huge_text_is_refused_from_its_beginning(gpt2):
    tokenizer = load_tokenizer(gpt2)
    with pytest.raises(RequestError, match="over 200 tokens"):
        tokenizer.encode("word " * 5_000_000, context=100)
    few_long_tokens = "-" * 5000
    assert len(tokenizer.encode(few_long_tokens, context=100)) < 100


def test_a_lone_surrogate_is_refused(gpt2):
    with pytest.raises(RequestError, match="character 1 is the lone surrogate"):
        load_tokenizer(gpt2).encode("a\ud800")
