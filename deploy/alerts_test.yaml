# promtool test rules deploy/alerts_test.yaml
# Each alert fires for the series called bad, and not for the one called good.
rule_files: [helm/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'stoker_time_to_first_token_seconds_bucket{model_name="bad",le="1"}', values: 0+1x70}
      - {series: 'stoker_time_to_first_token_seconds_bucket{model_name="bad",le="5"}', values: 0+60x70}
      - {series: 'stoker_time_to_first_token_seconds_bucket{model_name="bad",le="+Inf"}', values: 0+60x70}
      - {series: 'stoker_time_to_first_token_seconds_bucket{model_name="good",le="1"}', values: 0+60x70}
      - {series: 'stoker_time_to_first_token_seconds_bucket{model_name="good",le="+Inf"}', values: 0+60x70}
    alert_rule_test:
      - alertname: StokerSlowFirstToken
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations:
              summary: More than one request in twenty waits over a second for its first token.
  - interval: 1m
    input_series:
      - {series: 'vllm:kv_cache_usage_perc{model_name="bad"}', values: 0.99+0x70}
      - {series: 'vllm:kv_cache_usage_perc{model_name="good"}', values: 0.9+0x70}
    alert_rule_test:
      - alertname: StokerKvCacheFull
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations:
              summary: The KV cache is over 95% full. Add replicas, or use --kv-cache-dtype fp8.
  - interval: 1m
    input_series:
      - {series: 'stoker_pauses_total{model_name="bad"}', values: 0+5x70}
      - {series: 'stoker_pauses_total{model_name="good"}', values: 0+1x70}
    alert_rule_test:
      - alertname: StokerPausingRequests
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations:
              summary: Requests are paused for lack of KV cache, and computed again.
  - interval: 1m
    input_series:
      - {series: 'nv_inference_queue_duration_us_bucket{model="bad",le="500000"}', values: 0+1x70}
      - {series: 'nv_inference_queue_duration_us_bucket{model="bad",le="2500000"}', values: 0+60x70}
      - {series: 'nv_inference_queue_duration_us_bucket{model="bad",le="+Inf"}', values: 0+60x70}
      - {series: 'nv_inference_queue_duration_us_bucket{model="good",le="500000"}', values: 0+60x70}
      - {series: 'nv_inference_queue_duration_us_bucket{model="good",le="+Inf"}', values: 0+60x70}
    alert_rule_test:
      - alertname: StokerLongQueue
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations:
              summary: More than one request in twenty queues for over half a second. Add replicas.
  - interval: 1m
    input_series:
      - {series: 'nv_gpu_utilization{gpu_uuid="bad"}', values: 0+0x70}
      - {series: 'nv_gpu_utilization{gpu_uuid="good"}', values: 0.5+0x70}
    alert_rule_test:
      - alertname: StokerIdleGpu
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, gpu_uuid: bad}
            exp_annotations:
              summary: A GPU has done next to nothing for an hour.
  - interval: 1m
    input_series:
      - {series: 'stoker_engines_up{model_name="bad"}', values: 0+0x70}
      - {series: 'stoker_engines_up{model_name="good"}', values: 1+0x70}
    alert_rule_test:
      - alertname: StokerEngineDown
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations:
              summary: A model has had no running engine for five minutes. The log has the cause.
