"""What a model's engines are doing, under each name that dashboards and routers know it by."""

import time
from time import perf_counter

from stoker.server.metrics import counters as columns
from stoker.server.metrics.page import Labels, Page
from stoker.server.metrics.requests import triton_labels
from stoker.server.models.loaded import LoadedModel


class EngineTotals:
    """Added up over a model's replicas. It has none while its versions swap."""

    def __init__(self, model: LoadedModel) -> None:
        self.replicas = model.working_replicas
        self.infos = [replica.client.info for replica in model.replicas if replica.client.info]
        self.num_pages = sum(info.num_pages for info in self.infos)
        self.page_size = max((info.capacity.page_size for info in self.infos), default=0)
        self.num_running = self.stat("num_running")
        # An engine reports between steps, and has yet to see what arrived during this one.
        pending, held = map(model.counters.total, (columns.PENDING, columns.HELD))
        self.num_waiting = max(self.stat("num_waiting"), pending) + held
        self.used_share = self.stat("num_used_pages") / max(self.num_pages, 1)

    def stat(self, name: str) -> int:
        return sum(getattr(replica.stats, name) for replica in self.replicas)

    def in_last_step(self, name: str) -> int:
        return sum(getattr(replica.shape, name) for replica in self.replicas)

    def memory_bytes(self, *, on_cpu: bool) -> int:
        infos = (info for info in self.infos if (info.device == "cpu") == on_cpu)
        return sum(i.weight_bytes + i.workspace_bytes + i.kv_cache_bytes for i in infos)


def add_engine_families(page: Page, model: LoadedModel, own_labels: Labels) -> None:
    totals = EngineTotals(model)
    _add_stoker_families(page, model, totals, own_labels)
    _add_router_families(page, totals, own_labels)
    _add_backend_families(page, model, totals)
    _add_guide_families(page, model, totals)


def _add_stoker_families(
    page: Page, model: LoadedModel, totals: EngineTotals, labels: Labels
) -> None:
    for outcome, column in columns.OUTCOMES.items():
        count, how = model.counters.total(column), {**labels, "outcome": outcome}
        page.counter("stoker_requests_total", "Requests that have ended.", how, count)
    for name, description, histogram in (
        ("time_to_first_token", "From arrival to the first token.", columns.FIRST_TOKEN_SECONDS),
        ("time_per_output_token", "Mean time between tokens.", columns.PER_TOKEN_SECONDS),
        ("request_duration", "From arrival to the end.", columns.DURATION_SECONDS),
    ):
        page.histogram(f"stoker_{name}_seconds", description, labels, model.counters, histogram)
    for name, description in (
        ("prompt_tokens", "Prompt tokens admitted."),
        ("cached_tokens", "Prompt tokens found in the KV cache."),
        ("restored_tokens", "Tokens whose KV came back from host memory."),
        ("transfers", "Prompts whose KV came from a context server."),
        ("failed_transfers", "Prompts that were computed here, as their KV did not come."),
        ("output_tokens", "Tokens generated."),
        ("drafted_tokens", "Tokens drafted by speculation."),
        ("accepted_tokens", "Drafted tokens that were right."),
        ("steps", "Steps that the engine has run."),
        ("pauses", "Sequences paused for lack of KV cache."),
    ):
        page.counter(f"stoker_{name}_total", description, labels, totals.stat(f"total_{name}"))
    num_up = len(model.working_replicas)
    page.gauge("stoker_engines_up", "Replicas whose engine is running.", labels, num_up)


def _add_router_families(page: Page, totals: EngineTotals, labels: Labels) -> None:
    """The Gateway API's endpoint picker reads vLLM's names, Triton's or trtllm-serve's."""
    for names, description, value in (
        ("vllm:num_requests_waiting trtllm_num_requests_waiting", "Queued.", totals.num_waiting),
        ("vllm:num_requests_running trtllm_num_requests_running", "Running.", totals.num_running),
        (
            "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc trtllm_kv_cache_utilization",
            "Share of KV pages in use.",
            totals.used_share,
        ),
        ("trtllm_kv_cache_tokens_per_block", "Tokens in a KV page.", totals.page_size),
        ("trtllm_kv_cache_max_blocks", "KV pages.", totals.num_pages),
    ):
        for name in names.split():
            page.gauge(name, description, labels, value)
    shape = {"block_size": str(totals.page_size), "num_gpu_blocks": str(totals.num_pages)}
    page.gauge("vllm:cache_config_info", "The KV cache's shape.", {**labels, **shape}, 1)


def add_adapter_family(
    page: Page, model: LoadedModel, labels: Labels, in_use: list[tuple[str, str, bool]]
) -> None:
    config = model.spec.replicas[0].lora_config
    adapters = {"max_lora": str(config.max_loras if config else 0)}
    for state, is_running in (("running", True), ("waiting", False)):
        names = {name for of, name, runs in in_use if (of, runs) == (model.spec.name, is_running)}
        adapters[f"{state}_lora_adapters"] = ",".join(sorted(names))
    page.gauge("vllm:lora_requests_info", "Adapters in use.", {**labels, **adapters}, time.time())


def _add_backend_families(page: Page, model: LoadedModel, totals: EngineTotals) -> None:
    labels, used = triton_labels(model), totals.stat("num_used_pages")
    latest = max((replica.stats_time for replica in totals.replicas), default=perf_counter())
    families: dict[tuple[str, str], dict[str, float]] = {
        ("request", "request_type"): {
            "active": totals.num_running + totals.num_waiting,
            "max": sum(info.num_slots for info in totals.infos),
            "scheduled": totals.num_running,
            "context": totals.in_last_step("num_prompt_rows"),
            "waiting": totals.num_waiting,
        },
        ("runtime_memory", "memory_type"): {
            "cpu": totals.memory_bytes(on_cpu=True),
            "gpu": totals.memory_bytes(on_cpu=False),
            "pinned": 0,  # There is no pool, only a few small buffers.
        },
        ("kv_cache_block", "kv_cache_block_type"): {
            "max": totals.num_pages,
            "free": totals.num_pages - used,
            "used": used,
            "tokens_per": totals.page_size,
            "reused": totals.stat("total_cached_tokens") // max(totals.page_size, 1),
            "fraction": totals.used_share,
        },
        ("inflight_batcher", "inflight_batcher_specific_metric"): {
            "total_context_tokens": totals.in_last_step("num_prompt_tokens"),
            "generation_requests": totals.in_last_step("num_decode_rows"),
            "micro_batch_id": 0,
            "paused_requests": sum(replica.num_recent_pauses for replica in totals.replicas),
        },
        ("general", "general_type"): {
            "timestamp": round((time.time() - perf_counter() + latest) * 1e6),
            "iteration_counter": totals.stat("total_steps"),
        },
    }
    for (name, label), values in families.items():
        for kind, value in values.items():
            family, description = f"nv_trt_llm_{name}_metrics", f"By {label}, at the latest step."
            page.gauge(family, description, {**labels, label: kind}, value)
    for kind, stat in (("kv_cache_transfer_ms", "transfer_ms"), ("request_count", "transfers")):
        name, which = "nv_trt_llm_disaggregated_serving_metrics", "disaggregated_serving_type"
        page.counter(
            name, "Prompts received.", {**labels, which: kind}, totals.stat(f"total_{stat}")
        )
    for side, histogram in (("input", columns.INPUT_TOKENS), ("output", columns.OUTPUT_TOKENS)):
        name, description = f"nv_llm_{side}_token_len", f"Tokens in a request's {side}."
        which_side = {**labels, "response_metric_type": f"total_{side}_tokens"}
        page.histogram(name, description, which_side, model.counters, histogram)


def _add_guide_families(page: Page, model: LoadedModel, totals: EngineTotals) -> None:
    """Names that operators' guides use in alerts, although NVIDIA's back end has none of them."""
    labels, counters = triton_labels(model), model.counters
    ended = sum(map(counters.total, (columns.SUCCESSES, *columns.FAILURES.values())))
    page.counter("nv_trt_llm_request_count", "Requests that have ended.", labels, ended)
    pauses = totals.stat("total_pauses")
    page.counter("nv_trt_llm_paused_requests", "Pauses for lack of KV cache.", labels, pauses)
    rate = sum(replica.tokens_per_second() for replica in totals.replicas)
    for name, description, value in (
        ("inflight_request_count", "Running or queued.", totals.num_running + totals.num_waiting),
        ("active_request_count", "Running.", totals.num_running),
        ("kv_cache_block_usage", "Share of KV pages in use.", totals.used_share),
        ("kv_cache_block_fraction", "Share of KV pages in use.", totals.used_share),
        ("generation_tokens_per_second", "Over the last five seconds.", rate),
    ):
        page.gauge(f"nv_trt_llm_{name}", description, labels, value)
    for name, description, histogram in (
        ("time_to_first_token", "From arrival to the first token.", columns.FIRST_TOKEN_MS),
        ("inter_token_latency", "Between two tokens of a sequence.", columns.BETWEEN_TOKENS_MS),
    ):
        page.histogram(f"nv_trt_llm_{name}_ms", description, labels, counters, histogram)
