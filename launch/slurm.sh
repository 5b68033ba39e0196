#!/usr/bin/env bash
# A Slurm job that saves before its time is up, and goes on when it is requeued or submitted again.
# Submit it from the repository's root, with the environment active:
#   sbatch --nodes 2 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh grpo ... run.dir=runs/mine
# With SERVERS=N in front, each node gives N of its GPUs to rollout servers: see servers.sh.
#SBATCH --job-name glassloop
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal TERM@300
#SBATCH --open-mode append
set -euo pipefail

export NODES="$SLURM_JOB_NUM_NODES" PORT="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
HEAD="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export HEAD
if ((NODES > 1)); then # Every rank must reach every server, so these cannot stay on loopback.
    SERVER_HOSTS="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | xargs)"
    export SERVER_HOSTS
fi
export SERVER_LOGS="${SERVER_LOGS:-slurm-$SLURM_JOB_ID-servers}"

# On pre-emption Slurm signals this script too, which must outlast the save.
trap true TERM
srun --kill-on-bad-exit bash -c 'NODE=$SLURM_NODEID exec launch/nodes.sh "$@"' - "$@" run.resume=true
