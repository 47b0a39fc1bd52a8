"""How much of a model a worker holds: all of it, unless `stoker.parallel` says otherwise."""

from collections.abc import Sequence

import torch

from stoker.core.config import EngineConfig
from stoker.core.layout import Layout
from stoker.core.speculative import SpeculativeConfig
from stoker.core.status import Capacity
from stoker.layers.adapters import Banks
from stoker.layers.decoder import Decoder
from stoker.layers.source import Source
from stoker.ops.reference import ReferenceOps
from stoker.worker.adapters import Adapters
from stoker.worker.blueprint import Blueprint
from stoker.worker.device import choose_device
from stoker.worker.drafters.base import Drafter
from stoker.worker.drafters.loading import load_drafter
from stoker.worker.loading import load_decoder
from stoker.worker.runner import Runner


class Share:
    """Start-up calls these in this order."""

    layout = Layout()
    num_sharers = 1  # Ranks that divide this device's free memory.

    def device(self, config: EngineConfig) -> torch.device:
        ids = config.gpu_device_ids
        return choose_device(f"cuda:{ids[0]}" if ids else config.device)

    def open_source(self, blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> Source:
        return blueprint.open_source(device, dtype)

    def load_model(self, blueprint: Blueprint, source: Source, ops: ReferenceOps) -> Decoder:
        return load_decoder(blueprint, source, ops)

    def load_drafter(
        self, config: SpeculativeConfig, blueprint: Blueprint, model: Decoder, ops: ReferenceOps
    ) -> Drafter | None:
        return load_drafter(config, blueprint, model, ops)

    def make_banks(self, model: Decoder, targets: Sequence[str]) -> Banks:
        return Banks(model, targets)

    def await_weights(self) -> None:
        """Returns once no other rank on the device has anything left to load."""

    def agree(self, capacity: Capacity) -> Capacity:
        """The limits that every rank can meet."""
        return capacity

    def make_runner(
        self, model: Decoder, ops: ReferenceOps, capacity: Capacity, adapters: Adapters | None
    ) -> Runner:
        return Runner(model, ops, capacity, adapters=adapters)

    def settle(self, model: Decoder) -> None:
        """Called once any drafter is attached, and before graphs are captured."""
