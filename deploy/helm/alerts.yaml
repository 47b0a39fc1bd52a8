# Prometheus can also load this file as it is.
groups:
  - name: stoker
    rules:
      - alert: StokerSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le, model_name) (rate(stoker_time_to_first_token_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one request in twenty waits over a second for its first token.
      - alert: StokerKvCacheFull
        expr: vllm:kv_cache_usage_perc > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache is over 95% full. Add replicas, or use --kv-cache-dtype fp8.
      - alert: StokerPausingRequests
        expr: increase(stoker_pauses_total[5m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are paused for lack of KV cache, and computed again.
      - alert: StokerLongQueue
        expr: histogram_quantile(0.95, sum by (le, model) (rate(nv_inference_queue_duration_us_bucket[5m]))) > 500000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one request in twenty queues for over half a second. Add replicas.
      - alert: StokerIdleGpu
        expr: avg_over_time(nv_gpu_utilization[30m]) < 0.05
        for: 30m
        labels: {severity: info}
        annotations:
          summary: A GPU has done next to nothing for an hour.
      - alert: StokerEngineDown
        expr: stoker_engines_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A model has had no running engine for five minutes. The log has the cause.
