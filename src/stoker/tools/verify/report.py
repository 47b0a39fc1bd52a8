"""A report's verdict, and its text."""

import statistics
from dataclasses import dataclass

from stoker.tools.verify.scores import Report


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    min_top1: float
    max_kl: float
    max_perplexity_rise: float

    def failures(self, report: Report) -> list[str]:
        """Each test is worded so that NaN fails it."""
        found = []
        if not report.top1_agreement >= self.min_top1:
            found.append(f"top-1 agreement is below --min-top1 {self.min_top1:g}")
        if not report.mean_kl <= self.max_kl:
            found.append(f"KL divergence is above --max-kl {self.max_kl:g}")
        if not report.perplexity_rise <= self.max_perplexity_rise:
            limit = f"--max-perplexity-rise {self.max_perplexity_rise:g}"
            found.append(f"perplexity rose by more than {limit}")
        return found


def format_report(report: Report) -> str:
    generated = f", {report.num_generated:,} of them generated" if report.num_generated else ""
    prompts = f"{report.num_prompts} prompt{'s' * (report.num_prompts != 1)}"
    bound = "at least " if report.kl_is_lower_bound else ""
    lines = {
        "Model": f"{report.model} ({report.model_runs_on})",
        "Reference": f"{report.reference} ({report.reference_runs_on})",
        "Compared": f"{report.num_positions:,} tokens in {prompts}{generated}",
        "Top-1 agreement": f"{report.top1_agreement:.2%}",
        "KL divergence": f"{bound}{report.mean_kl:.3g} on average, {report.max_kl:.3g} at worst",
        "Perplexity": f"{report.perplexity:.3f} against {report.reference_perplexity:.3f} "
        f"({report.perplexity_rise:+.2%})",
        "First divergence": _divergence(report),
        "Error enters at": _stage(report),
        "Result": f"FAILED: {'; '.join(report.failures)}" if report.failures else "passed",
    }
    return "\n".join(f"{label:<18}{text}" for label, text in lines.items())


def _divergence(report: Report) -> str:
    if (at := report.first_divergence) is None:
        return "none"
    ours, theirs = at.token or at.token_id, at.reference_token or at.reference_token_id
    after = f", after {at.before!r}" if at.before else ""
    return f"prompt {at.prompt}, position {at.position}{after}: {ours!r} instead of {theirs!r}"


def _stage(report: Report) -> str:
    errors = report.stage_errors
    if not errors:
        return "unknown: the reference does not show the same layers"
    if report.worst_stage is None:
        return f"no layer: none differs by more than {max(errors.values()):.1e}"
    return (
        f"{report.worst_stage} most, which alone is off by {errors[report.worst_stage]:.2%} "
        f"(the median layer: {statistics.median(errors.values()):.2%})"
    )
