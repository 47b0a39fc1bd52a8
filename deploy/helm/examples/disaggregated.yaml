# Two context servers of one GPU each, and a generation server of two.
secrets:
  environment: stoker-environment  # With STOKER_KV_TRANSFER_KEY.
disaggregated:
  enabled: true
  context:
    replicas: 2
  generation:
    replicas: 1
    args: [--tp-size=2]
    resources:
      limits:
        nvidia.com/gpu: 2
      requests:
        cpu: "8"
        memory: 64Gi
sharedMemory: 8Gi
