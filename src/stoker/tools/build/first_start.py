"""Starts an engine and stops it, to fill Triton's cache: `python -m ... ENGINE DEVICE`."""

import sys

from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.parallel.share import lone_share
from stoker.worker.startup import load_worker

if __name__ == "__main__":
    try:
        config = EngineConfig(model=sys.argv[1], device=sys.argv[2])
        load_worker(config, share=lone_share(config)).close()
    except StokerError as error:
        sys.exit(f"stoker: error: {error}")
