"""What the model thought of tokens: its own distribution, before any option changed it."""

from msgspec import Struct


class Detail(Struct, frozen=True, array_like=True):
    """What to report beside a token's own logprob."""

    num_top: int = 0
    has_logits: bool = False


class Score(Struct, array_like=True):
    logprob: float
    rank: int | None  # From 1. Unknown for a beam's token outside `top_ids`.
    top_ids: list[int]
    top_logprobs: list[float]
    logits: bytes = b""  # float32
    # A beam's best next tokens: id, logprob after biases and penalties, and the model's own.
    choices: list[tuple[int, float, float]] = []


class Scores(Struct, array_like=True):
    """For an output's next tokens, or else for a run of the prompt's positions.

    A position's score is that of the token after it, so the prompt's last has only its logits.
    """

    request_id: int
    scores: list[Score]
    prompt_position: int | None = None
