"""From a config to an engine that is ready to serve."""

from stoker.core.config import EngineConfig
from stoker.engine.loop import Engine


def start_engine(config: EngineConfig) -> Engine:
    # Imported here so that only a process that runs a model pays for importing PyTorch.
    from stoker.worker.startup import load_worker

    return Engine(load_worker(config), config)
