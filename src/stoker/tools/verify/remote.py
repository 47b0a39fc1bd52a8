"""A reference behind an OpenAI-compatible URL. It shows only its likeliest tokens, as text."""

import asyncio
import math
from collections import defaultdict
from typing import Any

import aiohttp
import msgspec
import torch
from torch import Tensor

from stoker.text.tokenizer import Tokenizer
from stoker.tools.bench.client import error_message
from stoker.tools.bench.endpoint import Endpoint, ServerError
from stoker.tools.verify.scores import Comparison

_NUM_TOP = (20, 5)  # OpenAI's own API allows only the second.
_UNKNOWN = -1  # A token that the model's tokenizer lacks.


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class RemoteSide:
    def __init__(self, endpoint: Endpoint, tokenizer: Tokenizer) -> None:
        self._endpoint = endpoint.with_model()
        self.description = f"the server's {self._endpoint.model}"
        self._ids_by_spelling: dict[str, list[int]] = defaultdict(list)
        pieces = tokenizer.pieces(skip_special_tokens=False)
        for token_id in range(tokenizer.vocab_size):
            self._ids_by_spelling[_spell(pieces[token_id])].append(token_id)

    def compare(self, ids: list[int], logits: Tensor) -> Comparison:
        """Tokens that the server leaves out count as one, which can only lower the divergence."""
        reply = asyncio.run(self._score(ids))
        ours, places = logits.log_softmax(1), slice(1, len(ids))
        divergences, choices = [], []
        for row, top in zip(ours.double(), reply.top_logprobs[places], strict=True):
            assert top
            known = {
                max(alike, key=lambda token_id: float(row[token_id])): logprob
                for spelling, logprob in top.items()
                if (alike := [i for i in self._ids_by_spelling.get(spelling, ()) if i < len(row)])
            }
            pairs = [(math.exp(logprob), math.exp(row[i])) for i, logprob in known.items()]
            pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
            # Float32 leaves the rest's share uncertain by about this much.
            terms = (p * math.log(p / max(q, 1e-7)) for p, q in pairs if p > 1e-6)
            divergences.append(max(sum(terms), 0.0))
            best = max(top.values())
            choices.append(next((i for i, x in known.items() if x == best), _UNKNOWN))
        return Comparison(
            ours.gather(1, torch.tensor(ids[1:])[:, None])[:, 0],
            torch.tensor(reply.token_logprobs[places]),
            torch.tensor(divergences),
            ours.argmax(1),
            torch.tensor(choices),
        )

    async def _score(self, ids: list[int]) -> _Logprobs:
        endpoint, url = self._endpoint, f"{self._endpoint.base_url}/completions"
        request = {"model": endpoint.model, "prompt": ids, "max_tokens": 1, "echo": True}
        timeout = aiohttp.ClientTimeout(total=endpoint.timeout_s)
        try:
            async with aiohttp.ClientSession(headers=endpoint.headers, timeout=timeout) as session:
                for num_top in _NUM_TOP:
                    body = request | {"temperature": 0, "logprobs": num_top}
                    async with session.post(url, json=body, allow_redirects=False) as response:
                        content = await response.read()
                    if response.status not in (400, 422):
                        break
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"Cannot reach {url} ({str(error) or 'no answer'}).") from None
        if response.status != 200:
            raise ServerError(f"{url} answered HTTP {response.status}: {error_message(content)}")
        return _read_logprobs(content, len(ids), url)


def _read_logprobs(content: bytes, num_tokens: int, url: str) -> _Logprobs:
    try:
        found: Any = msgspec.json.decode(content)["choices"][0]["logprobs"]
        reply = msgspec.convert(found, _Logprobs)
    except (ValueError, LookupError, TypeError):
        reply = _Logprobs([], [])
    logprobs, tops = reply.token_logprobs[1:num_tokens], reply.top_logprobs[1:num_tokens]
    if not len(logprobs) == len(tops) == num_tokens - 1 or None in logprobs or not all(tops):
        raise ServerError(
            f"{url} did not return logprobs for the prompt, so it cannot be a reference. "
            "It must support `echo` together with `logprobs`."
        )
    return reply


def _spell(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
