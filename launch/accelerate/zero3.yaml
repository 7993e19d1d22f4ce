# ZeRO-3 on one machine. Add --num_processes N for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 8
