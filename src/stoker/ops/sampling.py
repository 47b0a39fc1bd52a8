"""The sampler's reference, and the layout of the per-slot settings that its kernels also read.

Tokens are drawn by Gumbel-max, with noise that is a pure function of seed, position and token id.
Options apply in transformers' order: penalties, temperature, top-k, top-p, min-p. Tokens that tie
with the last one kept are kept too.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.core.request import MAX_STOP_IDS, Request

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

# Columns of a slot's settings. The first six hold float32 bits.
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = range(6)
TOP_K, SEED_LOW, SEED_HIGH, PROMPT_LEN, MIN_TOKENS, NUM_STOP_IDS, STOP_IDS = range(6, 13)
NUM_SETTINGS = STOP_IDS + MAX_STOP_IDS

# Below this, dividing by the temperature could overflow, and the draw is greedy anyway.
MIN_TEMPERATURE = 1e-6
LOWEST_ALLOWED = -1e30  # A token that a mask allows stays above all that it forbids.
GOLDEN, MIX_FIRST, MIX_SECOND = 0x9E3779B1, 0x7FEB352D, 0x846CA68B


def pack_settings(requests: list[Request]) -> Ints:
    table = np.zeros((len(requests), NUM_SETTINGS), np.int32)
    floats, ints = [], []
    for row, request in zip(table, requests, strict=True):
        s = request.sampler
        temperature = s.temperature if s.temperature >= MIN_TEMPERATURE else 0.0
        penalties = (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
        floats.append((temperature, s.top_p, s.min_p, *penalties))
        is_masked = request.rules is not None and request.rules.has_masks  # Then the masks ban.
        banned = request.stop_ids if s.min_tokens and not is_masked else []
        seed = (s.seed & 0xFFFFFFFF, s.seed >> 32)
        ints.append((s.top_k, *seed, len(request.prompt_ids), s.min_tokens, len(banned)))
        if banned:
            row[STOP_IDS : STOP_IDS + len(banned)] = banned
    table.view(np.float32)[:, :TOP_K] = floats
    table.view(np.uint32)[:, TOP_K:STOP_IDS] = ints
    return table


def penalize(logits: Floats, settings: Ints, history: Ints) -> None:
    """In place. `history` is the prompt and the output so far."""
    repetition, presence, frequency = settings.view(np.float32)[REPETITION : FREQUENCY + 1]
    output = history[settings[PROMPT_LEN] :]
    if repetition != 1:
        seen = logits[history]
        logits[history] = np.where(seen > 0, seen / repetition, seen * repetition)
    if presence or frequency:
        ids, counts = np.unique(output, return_counts=True)
        logits[ids] -= presence + frequency * counts.astype(np.float32)
    if len(output) < settings[MIN_TOKENS]:
        logits[settings[STOP_IDS : STOP_IDS + settings[NUM_STOP_IDS]]] = -np.inf


def draw(logits: Floats, settings: Ints, position: int) -> int:
    temperature, top_p, min_p = settings.view(np.float32)[: MIN_P + 1]
    best = logits.argmax()
    if temperature == 0 or not np.isfinite(logits[best]):
        return int(best)
    scaled = (logits - logits[best]) / temperature
    floor = np.log(min_p) if min_p else -np.inf
    if settings[TOP_K] or top_p < 1:
        kept = np.sort(scaled)[::-1]
        if 0 < settings[TOP_K] < len(kept):
            kept = kept[kept >= kept[settings[TOP_K] - 1]]
        if top_p < 1:
            mass = np.cumsum(np.exp(kept), dtype=np.float64)
            kept = kept[: np.searchsorted(mass, top_p * mass[-1]) + 1]
        floor = max(floor, kept[-1])
    ids = np.flatnonzero(scaled >= floor)
    return int(ids[(scaled[ids] + _gumbel(ids, settings, position)).argmax()])


def _mix(bits: NDArray[np.uint32], key: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = (bits ^ (bits >> 16)) * np.uint32(MIX_FIRST) ^ key
    bits = (bits ^ (bits >> 15)) * np.uint32(MIX_SECOND)
    return bits ^ (bits >> np.uint32(16))


def _gumbel(ids: NDArray[np.intp], settings: Ints, position: int) -> NDArray[np.float64]:
    low, high = settings.view(np.uint32)[SEED_LOW : SEED_HIGH + 1, None]
    step = np.array([position + 1], np.uint32) * np.uint32(GOLDEN)
    first = _mix(_mix(low, high) + step, low)
    second = _mix(first + high, step)
    bits = _mix(ids.astype(np.uint32) * np.uint32(GOLDEN) + first, second)
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))
