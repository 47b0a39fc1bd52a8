"""trtllm-serve's `disaggregated_params`, by which a prompt passes from one server to another."""

from dataclasses import replace
from typing import Literal

from msgspec import Struct

from stoker.api.generation import Generation
from stoker.core.errors import RequestError
from stoker.protocols.job import Job, Json

FIELD = "disaggregated_params"

_ROLES = {"context_only": "context", "generation_only": "generation"}


class DisaggregatedParams(Struct):
    """A generation server draws the first token again, so it needs only the state."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    encoded_opaque_state: bytes | None = None

    def apply(self, job: Job, role: str | None, *, is_streamed: bool) -> None:
        if (wanted := _ROLES.get(self.request_type)) is None:
            return
        if role != wanted:
            raise RequestError(f"{self.request_type} needs --server-role {wanted}.", FIELD)
        if len(job.prompts) > 1:
            raise RequestError(f"{FIELD} takes one prompt at a time.", FIELD)
        if wanted == "generation":
            job.offer = self.encoded_opaque_state or b""
        elif is_streamed:
            raise RequestError("A context_only request cannot be streamed.", "stream")
        else:
            one = {"n": 1, "best_of": None, "use_beam_search": False, "min_tokens": None}
            job.params, job.makes_offer = replace(job.params, max_tokens=1, **one), True  # type: ignore[arg-type]


def hand_over_of(generation: Generation) -> Json:
    """For the reply to a `context_only` request. The state is written in Base64."""
    return {
        "request_type": "context_only",
        "first_gen_tokens": generation.token_ids,
        "ctx_request_id": generation.request.id,
        "encoded_opaque_state": generation.offer,
    }
