#!/usr/bin/env bash
# With vlp's environment active. $VLP_PRESET names another file for accelerate.
#   sbatch --nodes 4 "$(vlp presets slurm)" clip-vit-b32 data.train=/data/shards out=/shared/runs/clip
#SBATCH --job-name=vlp
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@180
set -euo pipefail

# The ranks are told to save three minutes before the time limit. The launcher would give them only 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-180}"

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# One launcher on each node. The node's number is known only there, hence the inner shell.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "${VLP_PRESET:-$(vlp presets zero2-multinode)}" \
    --deepspeed_multinode_launcher standard \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$first_node" \
    --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    -m vlp.train "$@"
