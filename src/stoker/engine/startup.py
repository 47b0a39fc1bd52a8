"""From a config to an engine that is ready to serve.

PyTorch is imported late, so that only a process that runs a model pays for it, and so that a
leader's followers import it at the same time.
"""

from collections.abc import Callable

from stoker.core.config import EngineConfig
from stoker.engine.loop import Engine
from stoker.engine.ranks.crew import Crew
from stoker.engine.ranks.launchers import follow_if_launched, layout_of
from stoker.engine.retuning import retune_if_needed


def start_engine(
    config: EngineConfig, on_lost_rank: Callable[[str], None] = lambda cause: None
) -> Engine:
    """`on_lost_rank` is called at once, on another thread. The engine's next step raises too."""
    layout = layout_of(config)
    if layout.world_size == 1:
        from stoker.worker.startup import load_worker

        retune_if_needed(config)
        return Engine(load_worker(config), config)

    follow_if_launched(config)
    crew = Crew(config, layout, on_lost_rank)
    try:
        from stoker.engine.ranks.lanes import Lanes
        from stoker.engine.ranks.leader import lead

        leader = lead(config, layout, crew)
        return Lanes(leader, config) if layout.attention_dp else Engine(leader, config)
    except BaseException as error:
        crew.close(str(error) or "The leader was interrupted.")
        raise
