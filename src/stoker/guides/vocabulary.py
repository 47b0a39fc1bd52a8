"""A tokenizer as llguidance sees it: the bytes that the detokenizer gives each of the logits.

Its EOS is one more token, past the last logit. That bit of a mask says whether the grammar is
complete, and each request's own stop ids take their cue from it.
"""

from pathlib import Path

from llguidance import LLTokenizer, TokenizerWrapper

from stoker.text.tokenizer import Tokenizer, load_tokenizer


class Vocabulary:
    def __init__(self, folder: str, size: int) -> None:
        self._tokenizer = load_tokenizer(Path(folder))
        spelling = _Spelling(self._tokenizer, size)
        self.pieces = spelling.tokens
        self.for_matchers = LLTokenizer(TokenizerWrapper(spelling))
        self.line_break_ids = [
            token_id for token_id, piece in enumerate(self.pieces) if piece in (b"\n", b"\n\n")
        ]

    def encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        has_logits = all(token_id < len(self.pieces) - 1 for token_id in ids)
        if has_logits and b"".join(self.pieces[token_id] for token_id in ids) == text.encode():
            return ids
        # The tokenizer added a space in front, or has tokens that the model lacks.
        return self.for_matchers.greedy_tokenize(text)


class _Spelling:
    """What `TokenizerWrapper` reads."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        pieces = tokenizer.pieces(skip_special_tokens=False)
        self.tokens = [*map(pieces.__getitem__, range(size)), b"<|complete|>"]
        self.special_token_ids = [*(i for i in tokenizer.special_ids.values() if i < size), size]
        self.bos_token_id, self.eos_token_id = None, size
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
