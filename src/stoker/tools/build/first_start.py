"""Starts an engine and stops it, to fill Triton's cache: `python -m ... ENGINE DEVICE`."""

import sys

from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.worker.startup import load_worker

if __name__ == "__main__":
    try:
        load_worker(EngineConfig(model=sys.argv[1], device=sys.argv[2])).close()
    except StokerError as error:
        sys.exit(f"stoker: error: {error}")
