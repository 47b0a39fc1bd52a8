"""From a config to an engine that is ready to serve.

PyTorch is imported late, so that only a process that runs a model pays for it, and so that a
leader's followers import it at the same time.
"""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from stoker.checkpoint.manifest import built_layout
from stoker.core.config import EngineConfig
from stoker.core.extras import require_extra
from stoker.core.layout import Layout
from stoker.core.transfer import KEY_VARIABLE
from stoker.engine.hand_over import ContextEngine, GenerationEngine
from stoker.engine.loop import Engine, Worker
from stoker.engine.ranks.launchers import follow_if_launched, layout_of
from stoker.engine.retuning import retune_if_needed

if TYPE_CHECKING:
    from stoker.engine.ranks.crew import Crew
    from stoker.worker.worker import Worker as OwnWorker

logger = logging.getLogger(__name__)


def start_engine(
    config: EngineConfig,
    on_lost_rank: Callable[[str], None] = lambda cause: None,
    on_crew: Callable[["Crew"], None] = lambda crew: None,
) -> Engine:
    """`on_lost_rank` is called at once, on another thread. The engine's next step raises too."""
    layout = layout_of(config)
    _report_surprises(config, layout)
    if config.server_role:
        _check_transfers()
    if layout.world_size == 1:
        from stoker.worker.startup import load_worker

        retune_if_needed(config)
        worker = load_worker(config)
        return engine_for(worker, worker, config)

    from stoker.engine.ranks.crew import Crew

    follow_if_launched(config)
    on_crew(crew := Crew(config, layout, on_lost_rank))
    try:
        from stoker.engine.ranks.lanes import Lanes
        from stoker.engine.ranks.leader import lead

        leader = lead(config, layout, crew)
        own = leader.driver.worker
        if layout.attention_dp:
            return cast(Engine, Lanes(engine_for(leader.driver, own, config), leader))
        return engine_for(leader, own, config, crew)
    except BaseException as error:
        crew.close(str(error) or "The leader was interrupted.")
        raise


def _report_surprises(config: EngineConfig, layout: Layout) -> None:
    if layout.attention_dp and layout.world_size == 1:
        logger.warning("--enable-attention-dp makes no difference on one rank. Give --ep-size too.")
    elif (built := built_layout(config.model)) and built != layout:
        logger.info("The engine was built for %s, and runs with %s.", built, layout)


def _check_transfers() -> None:
    require_extra("--server-role", "nixl", "nixl")
    if not os.environ.get(KEY_VARIABLE):
        logger.warning(
            "Without %s, any client can forge a hand-over and read or spoil the KV cache. Set it "
            "to one secret on all context and generation servers.",
            KEY_VARIABLE,
        )


def engine_for(
    worker: Worker, own: "OwnWorker", config: EngineConfig, crew: "Crew | None" = None
) -> Engine:
    """`own` is this rank's worker, and `crew` has any ranks that hold the same sequences."""
    if config.server_role is None:
        return Engine(worker, config)
    from stoker.engine.ranks.couriers import AllCouriers

    kind = ContextEngine if config.server_role == "context" else GenerationEngine
    return kind(worker, config, AllCouriers(own, config, crew))
