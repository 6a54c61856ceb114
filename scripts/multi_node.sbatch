#!/usr/bin/env bash
# One run over several nodes: sbatch scripts/multi_node.sbatch data=cifar10 model=resnet50 data.batch_size=1024
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# Near the time limit, requeue. Slurm then sends SIGTERM, on which the run saves a checkpoint.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# A requeued job keeps its id, and so its folder, where the same command continues the run.
srun .venv/bin/torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  train.py "$@" "hydra.run.dir=outputs/slurm_$SLURM_JOB_ID" &
wait $!
