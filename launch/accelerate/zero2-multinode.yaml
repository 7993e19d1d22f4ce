# ZeRO-2 on several machines. Start it on each with --machine_rank R --main_process_ip ADDRESS_OF_MACHINE_0.
# num_processes counts the GPUs of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
