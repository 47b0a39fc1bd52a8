"""What became of a request: for its client, for the log and for traces. Never its text."""

import logging
from collections.abc import Sequence
from itertools import chain
from time import perf_counter
from typing import NamedTuple

from stoker.api.generation import Generation
from stoker.protocols.job import Json
from stoker.server.access.caller import Caller
from stoker.server.models.loaded import Route
from stoker.server.settings import ServerOptions

logger = logging.getLogger(__name__)


class Timeline(NamedTuple):
    """Times are `perf_counter`'s. A phase that was not reached has no length."""

    phases: dict[str, tuple[float, float]]
    counts: dict[str, int]
    outcome: str

    @classmethod
    def of(
        cls, prompts: Sequence[Sequence[Generation]], arrival: float, start: float | None
    ) -> "Timeline":
        generations = list(chain(*prompts))
        end = max(each.finish_time or perf_counter() for each in generations)
        first_token = min(each.first_token_time or end for each in generations)
        start = min(start or first_token, first_token)
        phases = {
            "queue": (arrival, start),
            "prefill": (start, first_token),
            "decode": (first_token, end),
        }
        counts = {
            "prompt_tokens": sum(len(each[0].request.prompt_ids) for each in prompts),
            "cached_tokens": sum(min(x.num_cached_tokens for x in each) for each in prompts),
            "output_tokens": sum(len(each.token_ids) for each in generations),
            "pauses": sum(each.num_pauses for each in generations),
        }
        reasons = {"error" if each.error else each.finish_reason for each in generations}
        outcome = next((x for x in ("error", "cancelled", "length") if x in reasons), "stop")
        return cls(phases, counts, outcome)

    def summary(self) -> Json:
        times = {f"{name}_seconds": round(b - a, 6) for name, (a, b) in self.phases.items()}
        return times | self.counts


class Recorder:
    def __init__(self, options: ServerOptions) -> None:
        self.is_on = options.logs_requests or options.otlp_endpoint is not None
        self._logs_requests = options.logs_requests
        self._traces = None
        if options.otlp_endpoint is not None:
            from stoker.server.traces import Traces  # It needs an extra.

            self._traces = Traces(options.otlp_endpoint)

    def record(self, caller: Caller, route: Route, timeline: Timeline) -> None:
        fields: Json = {"request_id": caller.request_id, "model": route.model.spec.name}
        fields |= {"adapter": route.adapter.lora_name} if route.adapter else {}
        fields |= {"tenant": caller.tenant.name} if caller.tenant.name else {}
        fields["outcome"] = timeline.outcome
        if self._logs_requests:
            logger.info("A request has ended.", extra={"fields": fields | timeline.summary()})
        if self._traces:
            self._traces.add(caller.traceparent, timeline.phases, fields | timeline.counts)

    def close(self) -> None:
        if self._traces:
            self._traces.close()
