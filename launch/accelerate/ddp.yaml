# Plain data parallelism on one machine. Add --num_processes N for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
