"""How a replica's memory divides, as an engine's start-up would divide it."""

from stoker.core.status import Capacity
from stoker.tools.plan.speed import Replica
from stoker.worker.caches import with_window_pool
from stoker.worker.capacity import DEFAULT_LIMITS
from stoker.worker.memory import GPU_RESERVE_BYTES

MAX_BATCH_SIZE, _MAX_NUM_TOKENS, PAGE_SIZE = DEFAULT_LIMITS["cuda"]


def _workspace_bytes(model: Replica) -> int:
    shape = model.shape
    width = shape.step_width // model.layout.tp_size
    activations = 2 * _MAX_NUM_TOKENS * (width * 3 // 2 + shape.hidden_size)
    logits = 4 * MAX_BATCH_SIZE * shape.head_params // shape.hidden_size
    return activations + logits + 2 * shape.expert_padding + GPU_RESERVE_BYTES


def kv_cache_bytes(model: Replica, fraction: float) -> float:
    """`fraction` is of the memory that weights and workspace leave free."""
    room = (model.card.usable_bytes - _workspace_bytes(model)) * model.layout.world_size
    return (room - model.weight_bytes) * fraction


def count_sequences(model: Replica, fraction: float, length: float) -> int:
    """That the cache holds at this length, once windows have given back what they would."""
    shape, cache_bytes = model.shape, max(kv_cache_bytes(model, fraction), 0)
    windowed = [x for x in shape.attention if x.window < shape.context and not x.is_borrowed]
    if not windowed or shape.state_bytes or model.layout.pp_size > 1:
        return int(cache_bytes // model.kv_bytes(length))
    token_bytes = round(model.kv_bytes(1))
    windowed_bytes = round(token_bytes * sum(x.kv_width for x in windowed) / shape.stored_values(1))
    whole = Capacity(
        num_pages=int(cache_bytes // (token_bytes * PAGE_SIZE)),
        page_size=PAGE_SIZE,
        max_batch_size=MAX_BATCH_SIZE,
        max_num_tokens=_MAX_NUM_TOKENS,
        max_seq_len=shape.context,
    )
    size, num_pages = int(max(x.window for x in windowed)), length / PAGE_SIZE
    pools = with_window_pool(whole, size, 0, windowed_bytes, token_bytes - windowed_bytes).pools
    return int(min(x.num_pages / min(num_pages, x.most_each or num_pages) for x in pools))
