"""The stock `preprocessing` and `postprocessing` models, and the hooks that may extend them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.protocols.triton.errors import HookError
from stoker.protocols.triton.signature import Row
from stoker.protocols.triton.tensors import Array
from stoker.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Hook = Callable[..., Any]


@dataclass(frozen=True)
class Preprocessor:
    tokenizer: Tokenizer
    add_special_tokens: bool = True
    hook: Hook | None = None

    def prompt_ids(self, row: Row, context: int | None = None) -> Sequence[int]:
        prompt = row.scalar("text_input")
        if prompt is None:
            raise RequestError("The request has no text to continue.", "text_input")
        if self.hook:
            prompt = _call(self.hook, (str, list), prompt, row.by_name())
        if isinstance(prompt, list):
            return prompt
        special = self.add_special_tokens
        return self.tokenizer.encode(prompt, add_special_tokens=special, context=context)

    def word_ids(self, row: Row, role: str) -> list[list[int]]:
        encoded = (self.tokenizer.encode(w, add_special_tokens=False) for w in row.words(role))
        return [ids for ids in encoded if ids]

    def biases(self, row: Row) -> dict[int, float]:
        """Each token of a word gets the word's weight."""
        words, weights = row.words("embedding_bias_words"), row.array("embedding_bias_weights")
        if not words:
            return {}
        if weights is None or len(weights) != len(words):
            raise RequestError("embedding_bias_words needs as many embedding_bias_weights.")
        biases: dict[int, float] = {}
        for word, weight in zip(words, weights.tolist(), strict=True):
            for token_id in self.tokenizer.encode(word, add_special_tokens=False):
                biases[token_id] = biases.get(token_id, 0.0) + weight
        return biases

    def run(self, rows: Sequence[Row]) -> dict[str, Array]:
        """What a client gets when it calls this step by itself."""
        eos_id = -1 if self.tokenizer.eos_id is None else self.tokenizer.eos_id
        pad_token = self.tokenizer.special_tokens.get("pad_token")
        pad_id = (
            self.tokenizer.encode(pad_token, add_special_tokens=False)[0] if pad_token else eos_id
        )

        def column(role: str, default: int) -> Array:
            values = (row.scalar(role) for row in rows)
            return np.array([[default if value is None else value] for value in values])

        prompts = [self.prompt_ids(row) for row in rows]
        return {
            "INPUT_ID": padded(prompts, pad_id),
            "REQUEST_INPUT_LEN": np.array([[len(ids)] for ids in prompts]),
            "REQUEST_OUTPUT_LEN": column("max_tokens", 0),
            "BAD_WORDS_IDS": _word_lists([self.word_ids(row, "bad_words") for row in rows]),
            "STOP_WORDS_IDS": _word_lists([self.word_ids(row, "stop_words") for row in rows]),
            "EMBEDDING_BIAS": self._dense_biases(rows),
            "OUT_END_ID": column("end_id", eos_id),
            "OUT_PAD_ID": column("pad_id", pad_id),
        }

    def _dense_biases(self, rows: Sequence[Row]) -> Array:
        sparse = [self.biases(row) for row in rows]
        dense = np.zeros((len(rows), self.tokenizer.vocab_size if any(sparse) else 0), np.float32)
        for line, biases in zip(dense, sparse, strict=True):
            line[list(biases)] = list(biases.values())
        return dense


@dataclass(frozen=True)
class Postprocessor:
    tokenizer: Tokenizer
    skip_special_tokens: bool = True
    hook: Hook | None = None

    def finish(self, text: str, inputs: dict[str, Any], is_last: bool) -> str:
        return _call(self.hook, (str,), text, inputs, is_last) if self.hook else text

    def run(self, rows: Sequence[Row]) -> dict[str, Array]:
        """What a client gets when it calls this step by itself."""
        texts = []
        for row in rows:
            for ids in _beams(row):
                text = self.tokenizer.decode(ids, skip_special_tokens=self.skip_special_tokens)
                texts.append(self.finish(text, row.by_name() if self.hook else {}, True))
        return {"OUTPUT": np.array(texts, object)}


def padded(rows: Sequence[Sequence[Any]], filler: float) -> Array:
    width = max(map(len, rows))
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows])


def read_word_list(row: Row, role: str) -> list[list[int]]:
    """A [2, n] tensor: the words' ids run together, over where each word ends, padded with -1."""
    values = row.array(role)
    if values is None:
        return []
    ids, ends = values[: len(values) // 2].tolist(), values[len(values) // 2 :].tolist()
    bounds = list(pairwise([0, *(end for end in ends if end >= 0)]))
    if len(ids) != len(ends) or any(not start <= end <= len(ids) for start, end in bounds):
        raise RequestError(f"The second row of {role} must hold rising offsets into its first.")
    return [ids[start:end] for start, end in bounds if end > start]


def _word_lists(batch: Sequence[list[list[int]]]) -> Array:
    ids = padded([list(chain.from_iterable(words)) for words in batch], 0)
    ends = np.full(ids.shape, -1)
    for line, words in zip(ends, batch, strict=True):
        line[: len(words)] = list(accumulate(map(len, words)))
    return np.stack([ids, ends], axis=1)


def _beams(row: Row) -> list[list[int]]:
    tokens, lengths = row.array("TOKENS_BATCH"), row.array("SEQUENCE_LENGTH")
    if tokens is None or not len(tokens):
        return [[]] * (1 if lengths is None else len(lengths))
    if lengths is None:
        lengths = np.array([len(tokens)])
    if not len(lengths) or len(tokens) % len(lengths) or lengths.min() < 0:
        raise RequestError("SEQUENCE_LENGTH must hold a length for each beam of TOKENS_BATCH.")
    lines = zip(tokens.reshape(len(lengths), -1), lengths, strict=True)
    beams = [line[:length].tolist() for line, length in lines]
    if any(not 0 <= token_id < 2**31 for beam in beams for token_id in beam):
        raise RequestError("TOKENS_BATCH holds a number that is not a token id.")
    return beams


def _call(hook: Hook, result_types: tuple[type, ...], *arguments: object) -> Any:
    """A hook refuses a request by raising ValueError. Anything else is the operator's to see."""
    try:
        result = hook(*arguments)
    except ValueError as error:
        raise RequestError(str(error)) from None
    except Exception:
        logger.exception("A hook has failed.")
        raise HookError("A hook failed on this request. The server's log has the cause.") from None
    if not isinstance(result, result_types):
        wanted = " or ".join(kind.__name__ for kind in result_types)
        raise HookError(f"A hook returned {quoted(type(result).__name__)}, not {wanted}.")
    return result
