"""Whether a model can be divided as a layout says, and if not, the nearest layout that works."""

from collections.abc import Iterator, Sequence
from functools import partial

from stoker.core.errors import ConfigError
from stoker.core.layout import Layout
from stoker.core.schemes import MIN_GROUP_SIZE, Scheme
from stoker.layers.census import Census
from stoker.layers.decoder import Family
from stoker.worker.blueprint import Blueprint


def check_layout(layout: Layout, blueprint: Blueprint) -> None:
    if layout == Layout():
        return
    if layout.attention_dp and layout.pp_size > 1 and blueprint.config.server_role:
        raise ConfigError(
            f"{layout} cannot work with --server-role: a lane's earlier stages cannot move pages. "
            "Leave out --pp-size or --enable-attention-dp."
        )
    schemes = () if blueprint.quantizes_only_experts else blueprint.schemes
    check_division(layout, blueprint.family, Census(blueprint.family), schemes)


def check_division(
    layout: Layout, family: Family, census: Census, schemes: Sequence[Scheme]
) -> None:
    """`schemes` are those of the attention's weights."""
    find = partial(find_obstacle, family=family, census=census, schemes=schemes)
    if (obstacle := find(layout)) is None:
        return
    fitting = (each for each in _neighbours(layout) if not find(each))
    nearest = min(fitting, key=lambda each: _distance(each, layout))
    raise ConfigError(
        f"{layout} cannot work: {obstacle}. The nearest layout that can is {nearest}."
    )


def find_obstacle(
    layout: Layout, family: Family, census: Census, schemes: Sequence[Scheme]
) -> str | None:
    size = layout.tp_size
    if layout.pp_size > family.num_layers:
        return f"the model has only {family.num_layers} layers"
    if layout.pp_size > 1 and family.carries_across_blocks:
        return "the model's layers share caches or inputs, so they cannot be in different stages"
    if not family.num_experts and (layout.ep_size > 1 or layout.attention_dp):
        return "the model has no experts"
    if layout.ep_size > max(family.num_experts, 1):
        return f"the model has only {family.num_experts} experts"
    if layout.attention_dp:
        if not any(block.router for block in census.blocks):
            return "data-parallel attention cannot run experts that work beside an MLP"
        return None if size > 1 else "data-parallel attention needs several ranks"
    groups = {min(x.group_size, MIN_GROUP_SIZE) for x in schemes if x.group_size}
    for block in census.blocks if size > 1 else ():
        num_query, num_kv, _ = block.attention.heads
        if num_query % size:
            return f"the model's {num_query} attention heads do not divide among {size} ranks"
        if num_kv % size and size % num_kv:
            return f"{size} ranks can neither divide nor share the model's {num_kv} key-value heads"
        width = census.in_matrix(block.attention_out) // family.hidden_size // size
        if any(width % group for group in groups):
            return f"a rank's {width} attention outputs would break up groups of quantized weights"
    return None


def _neighbours(layout: Layout) -> Iterator[Layout]:
    """On no more ranks, since there may be no more devices."""
    for tp_size in range(1, layout.world_size + 1):
        for pp_size in range(1, layout.world_size // tp_size + 1):
            for ep_size in (n for n in range(1, tp_size + 1) if tp_size % n == 0):
                for attention_dp in {layout.attention_dp, False}:
                    yield Layout(tp_size, pp_size, ep_size, attention_dp)


def _distance(candidate: Layout, wanted: Layout) -> tuple[int, ...]:
    return (
        wanted.world_size - candidate.world_size,  # Fewer ranks may not hold the model.
        candidate.attention_dp != wanted.attention_dp,
        abs(candidate.tp_size - wanted.tp_size),
        abs(candidate.ep_size - wanted.ep_size),
    )
