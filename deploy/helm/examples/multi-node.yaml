# One model on two hosts of eight GPUs: tensor-parallel within each, and a pipeline between them.
nodes: 2
settings:
  tp_size: 8
  pp_size: 2
resources:
  limits:
    nvidia.com/gpu: 8
  requests:
    cpu: "32"
    memory: 256Gi
sharedMemory: 8Gi
