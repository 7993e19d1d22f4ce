# ZeRO-3 with the optimiser and the weights in host memory: the least GPU memory, and the slowest.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: cpu
  offload_param_device: cpu
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 8
