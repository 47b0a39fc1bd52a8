"""One choice's logprobs, in the shapes of chat and of completions."""

from collections.abc import Sequence

from stoker.api.generation import Generation
from stoker.core.scores import Score
from stoker.protocols.job import Json
from stoker.text.detokenizer import Detokenizer


class ChoiceLogprobs:
    """Each call covers the tokens that have come since the one before."""

    def __init__(self, generation: Generation) -> None:
        assert generation.tokenizer is not None
        self._generation = generation
        self._pieces = generation.tokenizer.pieces(skip_special_tokens=False)
        skip = generation.params.skip_special_tokens
        self._shown_pieces = generation.tokenizer.pieces(skip_special_tokens=skip)
        self._detokenizer: Detokenizer | None = None
        self._num_sent = self._offset = 0

    def for_chat(self) -> Json:
        content = [
            self._entry(token_id, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_ids, score.top_logprobs))}
            for token_id, score in zip(*self._take_new(), strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, *, echo: bool) -> Json:
        token_ids: list[int]
        scores: Sequence[Score | None]
        token_ids, scores = self._take_new()
        if self._detokenizer is None:
            prompt_ids = self._generation.request.prompt_ids
            self._detokenizer = Detokenizer(self._shown_pieces, () if echo else prompt_ids)
            if echo:
                token_ids = prompt_ids + token_ids
                scores = [None, *self._generation.prompt_scores[:-1], *scores]
        offsets = []
        for token_id in token_ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push((token_id,)))
        return {
            "tokens": list(map(self._spell, token_ids)),
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": list(map(self._by_spelling, token_ids, scores)),
            "text_offset": offsets,
        }

    def _take_new(self) -> tuple[list[int], list[Score]]:
        new = slice(self._num_sent, len(self._generation.token_ids))
        self._num_sent = new.stop
        return self._generation.token_ids[new], self._generation.scores[new]

    def _entry(self, token_id: int, logprob: float) -> Json:
        piece = self._pieces[token_id]
        return {"token": self._spell(token_id), "logprob": logprob, "bytes": list(piece)}

    def _by_spelling(self, token_id: int, score: Score | None) -> dict[str, float] | None:
        """The likeliest tokens, and the one that stands there. Of two alike, the likelier."""
        if score is None:
            return None
        found: dict[str, float] = {}
        for each, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
            found.setdefault(self._spell(each), logprob)
        found.setdefault(self._spell(token_id), score.logprob)
        return found

    def _spell(self, token_id: int) -> str:
        piece = self._pieces[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:  # Part of a character, which OpenAI writes like this.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
