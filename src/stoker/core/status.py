"""What an engine reports about itself."""

from msgspec import Struct

from stoker.core.layout import Layout


class Drafting(Struct, frozen=True, kw_only=True):
    """What a drafter can do, and what it costs. Times are shares of a step of very few rows."""

    max_depth: int
    max_size: int  # A draft's tokens.
    max_step_tokens: int  # Of all the drafts in a step.
    cost: float  # The time to draft one level.
    waiting_cost: float  # The time lost because a step must wait for the one before it.
    rows_per_step_time: int  # So many more rows double a step's time.
    context_cost: float = 0.0  # What each token of its context adds to a row with drafts.
    catch_up_cost: float = 0.0  # For each token that the drafter has to take before it can draft.


class Windows(Struct, frozen=True, kw_only=True):
    """A second pool of pages, for layers that see only a window. One window always fits."""

    num_pages: int
    size: int  # The widest of their windows.
    num_pinned: int  # A sequence's first tokens, which they never stop seeing.


class PoolSize(Struct, frozen=True):
    num_pages: int
    most_each: int = 0  # That one sequence holds between steps, if it gives pages back.


class Capacity(Struct, frozen=True, kw_only=True):
    """The limits that a worker was built for, and that every plan must respect."""

    num_pages: int  # Pages are numbered from 0. One sequence of `max_seq_len` always fits.
    page_size: int  # In tokens.
    max_batch_size: int  # Slots are numbered from 0.
    max_num_tokens: int  # New positions in one step.
    max_seq_len: int  # Prompt plus output.
    drafting: Drafting | None = None
    num_adapter_units: int = 0
    windows: Windows | None = None
    num_snapshots: int = 0  # Of recurrent layers' states. They are numbered after the slots.
    num_host_pages: int = 0
    num_host_snapshots: int = 0  # They are numbered after all the device's states.

    @property
    def pools(self) -> list[PoolSize]:
        """Every sequence needs pages of each."""
        pools = [PoolSize(self.num_pages)]
        if windows := self.windows:
            most_each = self.most_window_pages(windows.size, windows.num_pinned)
            pools.append(PoolSize(windows.num_pages, most_each))
        return pools

    def most_window_pages(self, size: int, num_pinned: int) -> int:
        # A window moves a step late, so it reaches over one accepted draft and the next.
        reach = size + 2 * (self.drafting.max_size if self.drafting else 0)
        # A run of n positions straddles at most (n - 2) // page_size + 2 pages.
        return (reach - 2) // self.page_size + 2 + -(-num_pinned // self.page_size)

    @property
    def num_states(self) -> int:
        """On the device: one for each slot, then each snapshot, then each of a step's drafts."""
        return self.max_samples + self.num_snapshots

    @property
    def max_samples(self) -> int:
        return self.max_batch_size + (self.drafting.max_step_tokens if self.drafting else 0)

    @property
    def has_trees(self) -> bool:
        return self.drafting is not None and self.drafting.max_size > self.drafting.max_depth


class ModelCost(Struct, frozen=True, kw_only=True):
    """The work that a token needs, from which a card's speed limit follows."""

    layer_params: int  # Matrix elements that each token meets inside the layers.
    layer_bytes: int
    head_params: int
    head_bytes: int
    kv_bytes_per_token: int
    attention_width: int  # Layers x query heads x head size.


class EngineInfo(Struct, frozen=True, kw_only=True):
    """Facts fixed at start-up."""

    device: str  # "cpu" or "cuda:N"
    device_name: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    vocab_size: int  # The number of logits, which may exceed the tokenizer's size.
    model_max_seq_len: int  # Above `capacity.max_seq_len` when the context had to shrink.
    capacity: Capacity
    cost: ModelCost
    weight_bytes: int
    workspace_bytes: int
    kv_cache_bytes: int
    layout: Layout = Layout()  # With several ranks, costs and sizes are the leader's alone.
    server_role: str | None = None

    @property
    def num_slots(self) -> int:
        """Of the whole engine, as its stats are. `capacity` is one lane's."""
        return self.capacity.max_batch_size * self.layout.num_lanes

    @property
    def num_pages(self) -> int:
        """Likewise."""
        return self.capacity.num_pages * self.layout.num_lanes


class EngineStats(Struct, kw_only=True):
    """The scheduler's gauges now, and its counts since start-up."""

    num_waiting: int = 0
    num_running: int = 0
    num_used_pages: int = 0
    total_steps: int = 0
    total_pauses: int = 0
    total_prompt_tokens: int = 0
    total_cached_tokens: int = 0
    total_output_tokens: int = 0
    total_drafted_tokens: int = 0
    total_accepted_tokens: int = 0
    total_restored_tokens: int = 0  # From host memory.
    total_transfers: int = 0  # Of prompts from other servers.
    total_transfer_ms: int = 0
    total_failed_transfers: int = 0
