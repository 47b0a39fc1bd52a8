"""The text of one completion: its tokens decoded, and cut at a stop id or a stop string."""

from collections.abc import Sequence

from stoker.core.request import Request
from stoker.core.sampling import SamplingParams
from stoker.text.detokenizer import Detokenizer
from stoker.text.stop_strings import StopStrings
from stoker.text.tokenizer import Tokenizer


class CompletionText:
    """What `push` and `flush` return joins to the same text however the tokens are grouped."""

    __slots__ = ("_detokenizer", "_hidden_ids", "_num_unstoppable", "_stops")

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: Request,
        params: SamplingParams,
        markup: tuple[str, ...] = (),
    ) -> None:
        pieces = tokenizer.pieces(skip_special_tokens=params.skip_special_tokens, markup=markup)
        keep_stop = params.include_stop_str_in_output and not params.guided_decoding
        self._detokenizer = Detokenizer(pieces, request.prompt_ids)
        self._hidden_ids = () if keep_stop else request.stop_ids
        stops = params.stop_strings
        self._stops = StopStrings(stops, keep_match=keep_stop) if stops else None
        self._num_unstoppable = request.sampler.min_tokens

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    def push(self, token_ids: Sequence[int]) -> str:
        if token_ids and token_ids[-1] in self._hidden_ids:  # A stop id can only come last.
            token_ids = token_ids[:-1]
        stops = self._stops
        if stops is None:
            return self._detokenizer.push(token_ids)
        text = ""
        for token_id in token_ids:
            if stops.matched is not None:
                break
            self._num_unstoppable -= 1
            piece = self._detokenizer.push((token_id,))
            text += stops.push(piece, may_stop=self._num_unstoppable < 0)
        return text

    def flush(self) -> str:
        """What was held back, once the completion has ended."""
        if self.stop_string is not None:
            return ""
        return (self._stops.flush() if self._stops else "") + self._detokenizer.flush()
