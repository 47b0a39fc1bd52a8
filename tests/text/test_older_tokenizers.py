"""Folders without a tokenizer.json, against the libraries that they were written for."""

import sys

import pytest
import sentencepiece
from transformers import AutoTokenizer

from stoker import ModelError
from stoker.text.tokenizer import load_tokenizer
from tests.support.folders import edit_json

LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "split_digits": True,
}
TRAININGS = {
    "llama": LLAMA,
    "gemma": LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<turn>"]},
    "unigram": {"model_type": "unigram"},
}
TEXTS = ["Tom  said,\n\t“No!” 12345 don't", "Zürich 北京 👩‍👩‍👧 e\u0301 ﬁn", "a<turn>b ", "x"]


@pytest.fixture
def passage(pytestconfig):
    return (pytestconfig.rootpath / "benchmarks/tom_sawyer.txt").read_text("utf-8")


def train(passage, folder, **settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passage.splitlines()),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=600,
        minloglevel=2,
        **settings,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize("name", TRAININGS)
def test_ids_equal_sentencepieces(name, passage, tmp_path):
    theirs, ours = train(passage, tmp_path, **TRAININGS[name]), load_tokenizer(tmp_path)
    for text in [*TEXTS, passage[:3000]]:
        ids = ours.encode(text)
        assert ids == theirs.encode(text, add_bos=True)
        if name != "unigram":
            assert ours.decode(ids, skip_special_tokens=True) == text


def test_special_tokens_and_the_config_are_read_as_transformers_reads_them(passage, tmp_path):
    train(passage, tmp_path, **LLAMA)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "eos_token": "</s>"}
    edit_json(tmp_path / "tokenizer_config.json", legacy=False, **config)
    ours, text = load_tokenizer(tmp_path), "<s>Tom said</s> no</s>yes"
    assert ours.encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ours.eos_id == 2


def test_a_damaged_file_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(ModelError, match=r"tokenizer\.model is damaged"):
        load_tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(ModelError, match="the `sentencepiece` extra"):
        load_tokenizer(tmp_path)


def test_qwens_merges_split_words_in_their_own_way(gpt2, tmp_path):
    original = AutoTokenizer.from_pretrained(gpt2)
    original.backend_tokenizer.model.save(str(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.encode(TEXTS[0]) != original.encode(TEXTS[0])
