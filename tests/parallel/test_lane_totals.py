"""With data-parallel attention, all that stands before the lanes counts the room in each."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from stoker.core.layout import Layout
from stoker.core.request import Request
from stoker.core.status import Capacity, EngineStats
from stoker.engine.ranks.lane_stages import LaneDriver
from stoker.engine.ranks.lanes import Lanes
from stoker.protocols.refusals import QueueError
from stoker.server.metrics import counters as columns
from stoker.server.metrics.engines import EngineTotals
from stoker.server.models.queues import check_queue
from stoker.server.router.picking import Choice, _cost
from tests.support.fake_worker import CountingWorker

CAPACITY = Capacity(num_pages=10, page_size=4, max_batch_size=4, max_num_tokens=16, max_seq_len=16)
ONE_LANE = CountingWorker(CAPACITY).info
TWO_LANES = replace(ONE_LANE, layout=Layout(2, 1, 2, attention_dp=True))


def model_running(num_requests):
    stats = EngineStats(num_running=num_requests, num_used_pages=2 * num_requests)
    replicas = [SimpleNamespace(client=SimpleNamespace(info=TWO_LANES), stats=stats)]
    counters = SimpleNamespace(total=lambda column: num_requests if column == columns.OPEN else 0)
    return SimpleNamespace(replicas=replicas, working_replicas=replicas, counters=counters)


def test_the_queue_begins_when_every_lane_is_full():
    check_queue(model_running(8), limit=1)
    with pytest.raises(QueueError):
        check_queue(model_running(9), limit=1)


def test_metrics_have_the_pages_of_every_lane():
    totals = EngineTotals(model_running(5))
    assert (totals.num_pages, totals.used_share) == (20, 0.5)


def test_prompts_that_begin_alike_leave_a_lane_once_it_is_full():
    leader = SimpleNamespace(driver=Mock(LaneDriver))
    lanes = Lanes(SimpleNamespace(info=TWO_LANES), leader)
    for index in range(8):
        lanes.submit([Request(index, [1, 2, 3])])
    assert list(lanes._lane_of.values()) == [0] * 4 + [1] * 4


def test_a_router_expects_no_queue_while_a_lane_has_room():
    def cost_with(info):
        status = SimpleNamespace(stats=EngineStats(num_running=6), info=info, num_routed=0)
        worker = SimpleNamespace(status=status, request_ids=(), num_prompt_tokens=0)
        return _cost(Choice(worker, [], 0), None)

    assert cost_with(TWO_LANES) < cost_with(ONE_LANE)
