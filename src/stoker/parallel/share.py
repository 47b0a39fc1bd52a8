"""A worker's start-up as one rank of several.

Only the leader drafts. A drafter is small, so dividing it would cost more time than it saved.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from msgspec import structs

from stoker.checkpoint.manifest import built_layout
from stoker.core.config import EngineConfig
from stoker.core.layout import Place
from stoker.core.speculative import SpeculativeConfig
from stoker.core.status import Capacity
from stoker.layers.adapters import Banks
from stoker.layers.decoder import Decoder
from stoker.layers.source import Source
from stoker.ops.reference import ReferenceOps
from stoker.parallel.act_order import take_regroupings
from stoker.parallel.banks import RankBanks
from stoker.parallel.data_parallel import EarlyLaneRunner, LaneDecoder, LaneRunner
from stoker.parallel.decoder import RankDecoder
from stoker.parallel.dispatch import Dispatcher
from stoker.parallel.fitting import check_layout
from stoker.parallel.loading import load_slices
from stoker.parallel.mesh import Mesh, exchange
from stoker.parallel.reducing import Reducer
from stoker.parallel.runner import FollowingRunner, RankRunner
from stoker.parallel.splitting import cuts_of
from stoker.worker.adapters import Adapters
from stoker.worker.blueprint import Blueprint, read_blueprint
from stoker.worker.caches import with_states_for_drafts
from stoker.worker.drafters.base import Drafter
from stoker.worker.loading import keep_inputs_wide
from stoker.worker.runner import Runner
from stoker.worker.share import Share


def lone_share(config: EngineConfig) -> Share:
    """The leader's share with no other rank running: enough to tune, compile and time it."""
    layout = config.layout(built_layout(config.model))
    if layout.world_size == 1:
        return Share()
    check_layout(layout, read_blueprint(config))
    return RankShare(Mesh.alone(Place(layout, 0), Share().device(config)))


class RankShare(Share):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self._place = mesh, mesh.place
        self.layout, self.num_sharers = mesh.place.layout, mesh.num_sharers
        self._samples = mesh.place.rank == 0 or (self.layout.attention_dp and mesh.after is None)
        self._reducer: Reducer | None = None

    def device(self, config: EngineConfig) -> torch.device:
        return self.mesh.device

    def open_source(self, blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> Source:
        engine = blueprint.stored.engine
        is_as_built = engine is not None and engine.manifest.layout == self.layout
        return blueprint.open_source(device, dtype, self._place.rank if is_as_built else 0)

    def load_model(self, blueprint: Blueprint, source: Source, ops: ReferenceOps) -> Decoder:
        slices = self._slices = load_slices(blueprint, source, ops, self._place)
        outline, summed = slices.outline, []
        for index, block in slices.blocks.items():
            cuts = cuts_of(whole := outline.blocks[index], self._place)
            pairs = zip(whole.linears, block.linears, strict=True)
            summed += [own for linear, own in pairs if cuts[linear].columns]
        self._reducer = self._choose_reducer(ops, blueprint.family.hidden_size)
        make: Callable[..., RankDecoder] = RankDecoder
        if self.layout.attention_dp:
            dispatcher = Dispatcher(self.mesh, ops, blueprint.family.num_experts)
            make = partial(LaneDecoder, dispatcher=dispatcher)
        return make(
            slices.embedding,
            list(slices.blocks.values()),
            outline.norm,
            slices.head or outline.head,
            outline.logit_cap,
            mesh=self.mesh,
            reducer=self._reducer,
            table=slices.table,
            summed=set(summed),
            regroupings=take_regroupings(self.mesh.stage, summed),
        )

    def load_drafter(
        self, config: SpeculativeConfig, blueprint: Blueprint, model: Decoder, ops: ReferenceOps
    ) -> Drafter | None:
        if not self._samples:
            return None
        # It may keep the whole embedding and head.
        if config.draft_model is not None or config.mode == "mtp":
            family, source = blueprint.family, blueprint.open_source(ops.device, ops.dtype)
            embedding, slices = family.embedding(source), self._slices
            head = family.head(source, embedding)
            keep_inputs_wide(head)
            blocks = [slices.blocks.get(i, x) for i, x in enumerate(slices.outline.blocks)]
            model = replace(model, embedding=embedding, blocks=blocks, head=head)
        return super().load_drafter(config, blueprint, model, ops)

    def make_banks(self, model: Decoder, targets: Sequence[str]) -> Banks:
        assert isinstance(model, RankDecoder)
        return RankBanks(self._slices, self._place, targets, model.regroupings)

    def await_weights(self) -> None:
        if self.mesh.device.type == "cuda":
            torch.cuda.empty_cache()
        exchange(self.mesh.everyone, True, bool)

    def agree(self, capacity: Capacity) -> Capacity:
        capacities = exchange(self.mesh.everyone, capacity, Capacity)
        names = "num_pages", "max_seq_len", "max_batch_size", "num_host_pages"
        least = {name: min(getattr(each, name) for each in capacities) for name in names}
        if capacity.num_snapshots:
            # A stage with no recurrent layer sets no host memory aside, and needs none.
            on_host = filter(None, (each.num_host_snapshots for each in capacities))
            least["num_host_snapshots"] = min(on_host, default=0)
            # With those that are set aside for drafts, since every rank holds them too.
            least["num_snapshots"] = min(x.num_states - x.max_batch_size for x in capacities)
        return with_states_for_drafts(structs.replace(capacities[0], **least))

    def make_runner(
        self, model: Decoder, ops: ReferenceOps, capacity: Capacity, adapters: Adapters | None
    ) -> Runner:
        assert isinstance(model, RankDecoder)
        kind = RankRunner if self._samples else FollowingRunner
        if self.layout.attention_dp:
            kind = LaneRunner if self._samples else EarlyLaneRunner
        return kind(model, ops, capacity, adapters=adapters)

    def settle(self, model: Decoder) -> None:
        assert isinstance(model, RankDecoder)
        outline, place = self._slices.outline.blocks, self._place
        del self._slices
        # A drafter has tapped the outline's blocks where an earlier stage has the real ones.
        taps = {i: model.taps.pop(block) for i, block in enumerate(outline) if block in model.taps}
        indexes = exchange(self.mesh.everyone, list(taps), list[int])[0]
        if indexes and (place.tp_rank == 0 or self.layout.attention_dp):
            model.relay_taps(place.layers(len(outline)), {i: taps.get(i, []) for i in indexes})
        # That tap finishes the last block for every token, which takes the whole stage.
        is_tapped = exchange(self.mesh.everyone, model.norm in model.taps, bool)[0]
        if is_tapped and self._place.is_last_stage:
            model.taps.setdefault(model.norm, [])

    def _choose_reducer(self, ops: ReferenceOps, width: int) -> Reducer:
        stage, on_host = self.mesh.stage, self.mesh.neighbours
        if on_host is None or not stage.is_capturable or self.layout.attention_dp:
            return Reducer(stage, ops)
        from stoker.ops.cuda.backend import CudaOps
        from stoker.parallel.fused_reducing import FusedReducer, checked_reducer, symmetric_buffers

        assert isinstance(ops, CudaOps)
        allocate = partial(symmetric_buffers, on_host, ops.device)
        make = partial(FusedReducer, stage, ops, width, allocate)
        return checked_reducer(stage, on_host, ops, width, make)

    def close(self) -> None:
        """Any thread may call it, to free one that waits for another rank."""
        if self._reducer is not None:
            self._reducer.close()
        self.mesh.close()
