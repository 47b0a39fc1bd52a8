"""How many requests may wait for a model, and for how long."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.api.client import EngineClient
from stoker.core.errors import EngineError
from stoker.core.images import ImagePrompt
from stoker.protocols.refusals import DeadlineError, QueueError
from stoker.server.metrics import counters as columns
from stoker.server.models.loaded import LoadedModel
from stoker.server.settings import LimitOptions


class Deadlines(NamedTuple):
    to_start: float | None
    to_end: float | None

    def error_at(self, deadline: float | None) -> EngineError:
        if deadline == self.to_end:
            return DeadlineError("The request did not end within its deadline_seconds.")
        return QueueError("Request timeout expired before the request left the queue.")


def check_queue(model: LoadedModel, limit: int) -> None:
    """Requests that have a free slot waiting for them do not count as queued."""
    if not limit:
        return
    replicas, counters = model.working_replicas, model.counters
    num_slots = sum(x.client.info.num_slots for x in replicas if x.client.info)
    num_queued = max(
        counters.total(columns.HELD),
        counters.total(columns.OPEN) - num_slots if num_slots else 0,
        sum(replica.stats.num_waiting for replica in replicas),
    )
    if num_queued >= limit:
        raise QueueError(f"Exceeds maximum queue size ({limit}). Try again later.")


def check_images(
    client: EngineClient, prompts: Sequence[Sequence[int]], tenant: str, limit_bytes: int
) -> None:
    """A small file can hold many pixels. A tenant with no images open is never refused."""
    new = [image for each in prompts if isinstance(each, ImagePrompt) for image in each.images]
    if not (new and limit_bytes):
        return
    held = {
        id(image): image  # A prompt's sequences share its images.
        for request in client.open_requests
        if request.sender and request.sender.tenant == tenant
        for image in request.images
    }
    if held and sum(len(image.pixels) for image in (*new, *held.values())) > limit_bytes:
        raise QueueError(
            f"The images of open requests would take more than {limit_bytes:,} bytes. "
            "Try again later."
        )


def queue_deadline(
    model: LoadedModel, limits: LimitOptions, arrival: float, asked_seconds: float
) -> float | None:
    policy = model.spec.queue
    usual = policy.timeout_seconds or limits.max_queue_seconds
    times = (usual, asked_seconds if policy.allows_shorter_timeout else 0)
    return min((arrival + seconds for seconds in times if seconds > 0), default=None)
