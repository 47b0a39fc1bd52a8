"""`stoker doctor`."""

import typer

from stoker.cli.options import DeviceFlag
from stoker.core.config import EngineConfig


def doctor(device: DeviceFlag = "auto") -> None:
    """Check the driver, memory, limits and a test kernel. Exits with 1 if a check fails."""
    device = EngineConfig(model="none", device=device).device
    from stoker.tools.doctor import examine

    has_failed = False
    for name, level, text in examine(device):
        print(f"{level:<9}{name:<18}{text}", flush=True)
        has_failed |= level == "failed"
    raise typer.Exit(int(has_failed))
