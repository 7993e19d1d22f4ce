# ZeRO-2 with the optimiser in host memory.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: cpu
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 8
