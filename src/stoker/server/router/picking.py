"""Chooses the worker that would have the least to compute before a request's first token."""

from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from stoker.core.request import Request
from stoker.scheduler.prefix import page_keys
from stoker.server.router.workers import Worker
from stoker.server.settings import RouterOptions

# Each cost is in prompt tokens.
_SEQUENCE_COST = 64  # Of sharing steps with one more sequence.
_ADAPTER_COST = 256  # Of reading an adapter that the worker has not used lately.
_QUEUE_COST = 2**20  # Of waiting for a slot or for pages.


class Choice(NamedTuple):
    worker: Worker
    page_keys: list[bytes]
    num_uncached_tokens: int


def can_run(worker: Worker, request: Request) -> bool:
    if worker.problem or (status := worker.status) is None:
        return False
    if (worker.role == "context") != request.makes_offer:
        return False
    has_room = len(request.prompt_ids) + len(request.output_ids) < status.info.capacity.max_seq_len
    return has_room and (request.adapter is None or request.adapter.folder in status.adapters)


def pick(workers: Iterable[Worker], request: Request, options: RouterOptions) -> Choice | None:
    """A worker of the other pool stands in when none of the request's own can."""
    able = [worker for worker in workers if can_run(worker, request)]
    pool = "long" if len(request.prompt_ids) >= options.long_prompt_tokens else "main"
    if not (able := [worker for worker in able if worker.pool == pool] or able):
        return None
    able.sort(key=lambda worker: worker.last_turn)
    if options.policy == "round-robin":
        return Choice(able[0], [], 0)

    @cache
    def keys_for(page_size: int, adapter_key: bytes) -> list[bytes]:
        adapter = request.adapter and replace(request.adapter, key=adapter_key)
        return page_keys(replace(request, adapter=adapter), page_size)

    def consider(worker: Worker) -> Choice:
        assert worker.status is not None
        size = worker.status.info.capacity.page_size
        keys = keys_for(size, worker.status.adapters[name] if name else b"")
        found = takewhile(lambda key: key in worker.pages or key in worker.promised_pages, keys)
        length = len(request.prompt_ids) + len(request.output_ids)
        return Choice(worker, keys, length - size * sum(1 for _ in found))

    name = request.adapter.folder if request.adapter else None
    return min(map(consider, able), key=lambda choice: _cost(choice, name))


def _cost(choice: Choice, adapter_name: str | None) -> int:
    worker = choice.worker
    assert worker.status is not None
    stats, info = worker.status.stats, worker.status.info
    # Its own count is a little old, but includes its other clients' requests.
    num_others = stats.num_running + stats.num_waiting - worker.status.num_routed
    num_open = len(worker.request_ids) + max(num_others, 0)
    is_short_of_pages = stats.num_waiting and stats.num_used_pages > 0.9 * info.num_pages
    return (
        choice.num_uncached_tokens
        + worker.num_prompt_tokens
        + _SEQUENCE_COST * num_open
        + _ADAPTER_COST * bool(adapter_name and adapter_name not in worker.recent_adapters)
        + _QUEUE_COST * bool(num_open >= info.num_slots or is_short_of_pages)
    )
