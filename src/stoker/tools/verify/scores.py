"""Two models' predictions for the same tokens, compared position by position."""

import math
from dataclasses import dataclass

import torch
from msgspec import Struct
from torch import Tensor

# Below this, two float32 implementations differ by their order of summation.
_NOISE = 1e-4


@dataclass
class Comparison:
    """Each tensor has a value for each position of one prompt."""

    logprobs: Tensor  # The model's, for the token that really follows.
    reference_logprobs: Tensor
    kl: Tensor  # Of the model from the reference, in nats.
    choices: Tensor  # The model's likeliest token.
    reference_choices: Tensor


def compare(ids: list[int], logits: Tensor, reference_logits: Tensor) -> Comparison:
    # Either vocabulary may be padded, with tokens that no text has.
    width = min(logits.shape[1], reference_logits.shape[1])
    ours, theirs = logits[:, :width].log_softmax(1), reference_logits[:, :width].log_softmax(1)
    following = torch.tensor(ids[1:]).clamp_max(width - 1)[:, None]
    terms = torch.where(theirs == -math.inf, 0.0, theirs.exp() * (theirs - ours))
    return Comparison(
        ours.gather(1, following)[:, 0],
        theirs.gather(1, following)[:, 0],
        terms.sum(1).clamp_min(0),
        ours.argmax(1),
        theirs.argmax(1),
    )


class Divergence(Struct, frozen=True):
    """Where the likeliest tokens first differ. Prompts count from 1, positions from 0."""

    prompt: int
    position: int
    token_id: int
    reference_token_id: int
    before: str = ""
    token: str = ""
    reference_token: str = ""


class Report(Struct, kw_only=True):
    """What `--report-json` holds. Fields are only ever added."""

    format_version: int = 1
    model: str
    model_runs_on: str
    reference: str
    reference_runs_on: str
    num_prompts: int
    num_positions: int
    num_generated: int  # Positions whose token the model chose. Perplexity leaves them out.
    top1_agreement: float
    mean_kl: float
    max_kl: float
    kl_is_lower_bound: bool = False
    perplexity: float
    reference_perplexity: float
    perplexity_rise: float
    first_divergence: Divergence | None
    stage_errors: dict[str, float] = {}  # What each stage adds by itself, relative to its output.
    worst_stage: str | None = None
    failures: list[str] = []


def summarize(comparisons: list[Comparison], prompts: list[list[int]], **names: str) -> Report:
    def perplexity(logprobs: list[Tensor]) -> float:
        given = [x[: len(ids) - 1] for x, ids in zip(logprobs, prompts, strict=True)]
        return float(torch.cat(given).double().mean().neg().exp())

    ours = perplexity([c.logprobs for c in comparisons])
    theirs = perplexity([c.reference_logprobs for c in comparisons])
    kl = torch.cat([c.kl for c in comparisons])
    agrees = torch.cat([c.choices == c.reference_choices for c in comparisons])
    divergences = (
        Divergence(number, at + 1, int(c.choices[at]), int(c.reference_choices[at]))
        for number, c in enumerate(comparisons, 1)
        for at in (c.choices != c.reference_choices).nonzero().flatten().tolist()
    )
    return Report(
        **names,  # type: ignore[arg-type]
        num_prompts=len(prompts),
        num_positions=len(kl),
        num_generated=len(kl) - sum(len(ids) - 1 for ids in prompts),
        top1_agreement=float(agrees.double().mean()),
        mean_kl=float(kl.mean()),
        max_kl=float(kl.max()),
        perplexity=ours,
        reference_perplexity=theirs,
        perplexity_rise=ours / theirs - 1,
        first_divergence=next(divergences, None),
    )


def add_stage_errors(report: Report, stages: list[Tensor], reference_stages: list[Tensor]) -> None:
    """The reference's stages were each given the model's input, so no error is inherited."""
    names = ["embedding", *(f"layer {index}" for index in range(len(stages) - 2)), "head"]
    for name, ours, theirs in zip(names, stages, reference_stages, strict=True):
        width = min(ours.shape[1], theirs.shape[1])
        ours, theirs = ours[:, :width], theirs[:, :width]
        # Token by token, since a few have activations a thousand times the size of the others'.
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-12)
        report.stage_errors[name] = float(errors.mean().nan_to_num(math.inf, math.inf))
    worst = max(names, key=report.stage_errors.__getitem__)
    report.worst_stage = worst if report.stage_errors[worst] > _NOISE else None
