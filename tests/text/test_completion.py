import random

import pytest
import tokenizers
from tokenizers import decoders

from stoker import SamplingParams
from stoker.core.request import Request, Sampler
from stoker.text.completion import CompletionText
from stoker.text.tokenizer import Tokenizer, load_tokenizer
from tests.support.texts import word_tokenizer

LLAMA_2_DECODER = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return load_tokenizer(smollm)


def streamed(tokenizer, prompt_ids, ids, *, stop_ids=(), min_tokens=0, **options):
    """The pieces of text, one token at a time. They must join to the text of all at once."""
    request = Request(0, prompt_ids, None, Sampler(min_tokens=min_tokens), list(stop_ids))
    singly, at_once = (CompletionText(tokenizer, request, SamplingParams(**options)) for _ in "12")
    pieces = [*(singly.push([token_id]) for token_id in ids), singly.flush()]
    assert "".join(pieces) == at_once.push(ids) + at_once.flush()
    return pieces


@pytest.mark.parametrize("decoder", [decoders.Metaspace(), LLAMA_2_DECODER])
def test_leading_spaces_survive(decoder):
    backend = word_tokenizer(["<s>", "▁red", "▁fox", "es", "▁run"], decoder)
    tokenizer = Tokenizer(backend)
    assert streamed(tokenizer, [1], [2, 3, 4]) == [" fox", "es", " run", ""]
    backend.add_special_tokens(["<s>"])
    tokenizer = Tokenizer(backend)
    assert "".join(streamed(tokenizer, [1, 0, 0, 0, 0], [2, 0, 4])) == " fox run"
    assert "".join(streamed(tokenizer, [0], [0, 2, 3, 4])) == "foxes run"


def test_byte_tokens_make_whole_characters():
    backend = word_tokenizer(["▁a", "<0xE2>", "<0x82>", "<0xAC>"], LLAMA_2_DECODER)
    assert streamed(Tokenizer(backend), [0], [1, 2, 3, 0]) == ["", "", "€", " a", ""]
    assert streamed(Tokenizer(backend), [0, 1, 2], [3]) == ["€", ""]
    assert streamed(Tokenizer(backend), [0], [1, 2]) == ["", "", "\ufffd"]


def test_word_pieces():
    backend = word_tokenizer(["red", "fox", "##es", "."], decoders.WordPiece())
    assert "".join(streamed(Tokenizer(backend), [0], [1, 2, 3])) == " foxes."


@pytest.mark.parametrize("model", ["smollm", "pythia", "gpt2"])
@pytest.mark.parametrize("skip", [True, False])
def test_random_ids_decode_as_the_library_does(model, skip, request):
    folder = request.getfixturevalue(model)
    ours = load_tokenizer(folder)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    size, rng = theirs.get_vocab_size(), random.Random(0)
    # Single bytes and special tokens come first, and added tokens last.
    ranges = [(0, 300), (0, size), (size - 30, size)]
    ids = [rng.randrange(*rng.choice(ranges)) for _ in range(3000)]
    text = "".join(streamed(ours, ours.encode("a"), ids, skip_special_tokens=skip))
    assert text == theirs.decode(ids, skip_special_tokens=skip)


def test_characters_are_never_split(tokenizer):
    text = "naïve 北京 👩‍👩‍👧"
    pieces = streamed(tokenizer, [81], tokenizer.encode(text))
    assert "".join(pieces) == text
    assert "" in pieces[:-1]


def test_ids_past_the_tokenizer_give_no_text(pythia):
    assert streamed(load_tokenizer(pythia), [50300], [50300] * 3) == [""] * 4


def test_a_stop_id_is_hidden_unless_asked_for(tokenizer):
    ids = tokenizer.encode(" blue whale,")
    assert "".join(streamed(tokenizer, [81], ids, stop_ids=[28])) == " blue whale"
    kept = streamed(tokenizer, [81], ids, stop_ids=[28], include_stop_str_in_output=True)
    assert "".join(kept) == " blue whale,"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "le, gr"}, " blue wha"),
        ({"stop": "le, gr", "include_stop_str_in_output": True}, " blue whale, gr"),
        ({"stop": ["ale", "wh"]}, " blue "),
        ({"stop": " blue"}, ""),
        ({"stop": "whale!"}, " blue whale, green frog, red"),
        ({"stop": " red fox"}, " blue whale, green frog, red"),
        ({"stop": ",", "min_tokens": 3}, " blue whale, green frog"),
        ({"stop": [",", ", x"], "min_tokens": 3}, " blue whale, green frog"),
    ],
)
def test_stop_strings(tokenizer, options, expected):
    ids = tokenizer.encode(" blue whale, green frog, red")
    assert "".join(streamed(tokenizer, [81], ids, **options)) == expected


def test_stop_strings_that_overlap_themselves():
    pieces = ["a", "b", "ab", "aab", "ba"]
    tokenizer, rng = Tokenizer(word_tokenizer(pieces)), random.Random(0)
    for _ in range(500):
        ids = rng.choices(range(len(pieces)), k=8)
        stop = "".join(rng.choices("ab", k=rng.randint(1, 6)))
        expected = "".join(pieces[i] for i in ids).partition(stop)[0]
        assert "".join(streamed(tokenizer, [0], ids, stop=stop)) == expected
