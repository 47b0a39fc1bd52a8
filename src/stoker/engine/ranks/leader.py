"""The first rank: how it starts, and the worker that its loop sees."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.core.layout import Layout, Place
from stoker.core.plan import Plan, StepOutput
from stoker.engine.ranks import joining
from stoker.engine.ranks.crew import Crew
from stoker.engine.ranks.driver import Driver
from stoker.engine.ranks.lane_stages import LaneDriver, link_stages
from stoker.engine.ranks.messages import Start
from stoker.parallel.fitting import check_layout
from stoker.parallel.share import RankShare
from stoker.worker.blueprint import read_blueprint
from stoker.worker.startup import load_worker

# By device: how many times longer than a rank's silence a step may take.
_STEP_PATIENCE = {"cuda": 6, "cpu": 60}


def lead(config: EngineConfig, layout: Layout, crew: Crew) -> "Leader":
    """Returns once every rank has loaded."""
    check_layout(layout, read_blueprint(config))
    device = joining.device_at(joining.Seat(0, 0, len(crew.launch.ranks)), config)
    store, address = joining.open_store(crew.host, crew.folder)
    crew.muster(Start(config, crew.work_address, address))
    with blaming_lost_ranks(crew.explain):
        share = RankShare(joining.join(Place(layout, 0), device, store, address, crew.check))
        crew.cleanups.append(share.close)
        worker = load_worker(config, share=share)
        if layout.attention_dp:
            driver: Driver = LaneDriver(worker, share.mesh, link_stages(share.mesh, address))
        else:
            driver = Driver(worker, crew.send)
        for _ in range(layout.world_size - 1):
            crew.receive()
    crew.has_started = True
    patience = config.rank_timeout_seconds * _STEP_PATIENCE[device.type]
    return Leader(driver, crew, patience, share.close)


@contextmanager
def blaming_lost_ranks(explain: Callable[[], None]) -> Iterator[None]:
    """A collective's own error says only that a connection has closed."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, StokerError):
            explain()
        raise


class Leader:
    """A driver, watched for ranks that are lost or stuck."""

    def __init__(
        self, driver: Driver, crew: Crew, patience_seconds: float, disconnect: Callable[[], None]
    ) -> None:
        self.info, self.adapters, self.trace = driver.info, driver.adapters, driver.trace
        self.driver, self.crew, self.is_loading_pages = driver, crew, driver.is_loading_pages
        self._patience_seconds, self._disconnect = patience_seconds, disconnect

    def launch(self, plan: Plan) -> None:
        with self.waiting():
            self.driver.launch(plan)

    def collect(self) -> StepOutput:
        with self.waiting():
            return self.driver.collect()

    def close(self) -> None:
        self.crew.close()
        self.driver.close()
        gc.collect()  # Graphs must go before the connections that they use.
        self._disconnect()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that may wait for another rank."""
        self.crew.check()
        self.crew.step_deadline = monotonic() + self._patience_seconds
        try:
            with blaming_lost_ranks(self.crew.explain):
                yield
        finally:
            self.crew.step_deadline = math.inf
        self.crew.check()  # Collectives that were cut short have left nonsense.
