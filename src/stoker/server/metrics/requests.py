"""Triton's own families and statistics, which every model has, a step of an ensemble too."""

import numpy as np

from stoker.protocols.job import Json
from stoker.server.metrics import counters as columns
from stoker.server.metrics.page import Labels, Page, edges_of
from stoker.server.models.loaded import LoadedModel
from stoker.server.settings import MetricsOptions

_STAGES = {
    "request": "from arrival to the end",
    "queue": "before the engine first schedules them",
    "compute_input": "being checked and tokenized",
    "compute_infer": "in the engine",
    "compute_output": "being turned into responses",
}


def triton_labels(model: LoadedModel) -> Labels:
    spec = model.spec
    tags = {f"_{name}": value for name, value in spec.config.get("metric_tags", {}).items()}
    return {"model": spec.name, "version": str(spec.version)} | tags


def add_request_families(page: Page, model: LoadedModel, options: MetricsOptions) -> None:
    labels, counters = triton_labels(model), model.counters
    successes = counters.total(columns.SUCCESSES)
    page.counter("nv_inference_request_success", "Requests that succeeded.", labels, successes)
    for reason, column in columns.FAILURES.items():
        failures, why = counters.total(column), {**labels, "reason": reason}
        page.counter("nv_inference_request_failure", "Requests that failed.", why, failures)
    inferences = counters.total(columns.INFERENCES)
    page.counter("nv_inference_count", "Items in the batches of requests.", labels, inferences)
    page.counter("nv_inference_exec_count", "Executions: one for each request.", labels, successes)
    pending = counters.total(columns.PENDING) + counters.total(columns.HELD)
    page.gauge("nv_inference_pending_request_count", "Requests not yet scheduled.", labels, pending)
    for stage, meaning in _STAGES.items():
        description = f"Microseconds that requests spend {meaning}."
        total = round(counters.total(columns.STAGES[stage]))
        page.counter(f"nv_inference_{stage}_duration_us", description, labels, total)
        if options.has_summaries:
            name = f"nv_inference_{stage}_summary_us"
            family, recent = page.family(name, description, "summary"), counters.recent(stage)
            for quantile in options.quantiles:
                value = float(np.quantile(recent, quantile)) if len(recent) else float("nan")
                family.add_sample(name, {**labels, "quantile": str(quantile)}, value)
            family.add_sample(f"{name}_count", dict(labels), successes)
            family.add_sample(f"{name}_sum", dict(labels), total)
    # A family of its own, since the name before _bucket is already a counter's.
    counts, _ = counters.buckets(columns.QUEUE_US)
    for edge, count in zip(edges_of(columns.QUEUE_US), counts, strict=True):
        name, bucket = "nv_inference_queue_duration_us_bucket", {**labels, "le": edge}
        page.counter(name, "Requests by their microseconds in the queue.", bucket, count)
    if model.spec.kind not in ("preprocessing", "postprocessing"):
        name, description = "nv_inference_first_response_histogram_ms", "Time to a first response."
        page.histogram(name, description, labels, counters, columns.FIRST_RESPONSE_MS)
    page.gauge("nv_model_load_duration_secs", "Seconds to load.", labels, model.load_seconds)
    for name in ("num_hits", "num_misses", "hit_duration", "miss_duration"):
        page.counter(f"nv_cache_{name}_per_model", "Zero: responses are not cached.", labels, 0)


def statistics(model: LoadedModel) -> Json:
    counters = model.counters
    count = int(counters.total(columns.SUCCESSES))
    stages = {
        stage: {"count": count, "ns": round(counters.total(column) * 1e3)}
        for stage, column in columns.STAGES.items()
    }
    failures = {
        "count": int(sum(map(counters.total, columns.FAILURES.values()))),
        "ns": round(counters.total(columns.FAILURE_US) * 1e3),
    }
    stages |= {"success": stages.pop("request"), "fail": failures}
    unused = {name: {"count": 0, "ns": 0} for name in ("cache_hit", "cache_miss")}
    return {
        "name": model.spec.name,
        "version": str(model.spec.version),
        "last_inference": int(counters.largest(columns.LAST_INFERENCE_MS)),
        "inference_count": int(counters.total(columns.INFERENCES)),
        "execution_count": count,
        "inference_stats": stages | unused,
        "response_stats": {},
        "batch_stats": [],
        "memory_usage": [
            {
                "type": "CPU" if info.device == "cpu" else "GPU",
                "id": int(info.device.partition(":")[2] or 0),
                "byte_size": info.weight_bytes + info.workspace_bytes + info.kv_cache_bytes,
            }
            for replica in model.replicas
            if (info := replica.client.info)
        ],
    }
