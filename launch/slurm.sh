#!/usr/bin/env bash
# A Slurm job that saves and requeues itself when its time is nearly up, or when it is pre-empted.
# Submit it from the repository's root, with the environment active:
#   sbatch --nodes 2 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh grpo ... run.dir=runs/mine
# With SERVERS=N in front, each node gives N of its GPUs to rollout servers: see servers.sh.
# The signal comes a minute more than GRACE_S before the time limit, so raise the two together.
#SBATCH --job-name glassloop
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --mem 0
#SBATCH --requeue
#SBATCH --signal B:USR1@360
#SBATCH --open-mode append
set -euo pipefail

[[ -f launch/nodes.sh ]] ||
    { echo "glassloop: error: Submit this job from the repository's root." >&2; exit 2; }

# The plain id of an array's last task would name the whole array.
job="$SLURM_JOB_ID" late=false
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
trap 'late=true; scancel --signal TERM "$job" || true' USR1
# When Slurm ends the job it signals this script too, which must outlast the save.
trap true TERM

export NODES="$SLURM_JOB_NUM_NODES" PORT="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
HEAD="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export HEAD
if ((NODES > 1)); then # Every rank must reach every server, so these cannot stay on loopback.
    SERVER_HOSTS="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | xargs)"
    export SERVER_HOSTS
fi
export SERVER_LOGS="${SERVER_LOGS:-slurm-$SLURM_JOB_ID-servers}"

plan="$(python launch/slurm_plan.py "$@")"
{ read -r folder; read -r resume; } <<<"$plan"
newest() { printf '%s\n' "$folder"/checkpoints/step_*[0-9] | tail -n 1; }
before="$(newest)" status=1

if ! $late; then
    # Once one node has ended, the others get two minutes to finish their files.
    srun --kill-on-bad-exit=0 --wait 120 bash -c 'NODE=$SLURM_NODEID exec launch/nodes.sh "$@"' - \
        "$@" "run.resume=$resume" &
    step=$! status=0
    # A signal ends `wait` early, while the trainer is still saving.
    while kill -0 $step 2>/dev/null; do wait $step || true; done
    wait $step || status=$?
fi
((status != 0)) || exit 0

# Slurm never requeues a job that ends by itself, even if it does so because Slurm has warned it.
state="$(scontrol show job "$job")"
if [[ $state != *JobState=RUNNING* ]]; then # It has been cancelled, or is already requeued.
    exit $status
elif [[ $state =~ PreemptTime=[0-9] ]] || { $late && [[ $(newest) != "$before" ]]; }; then
    echo "Requeueing job $job, which will go on in $folder."
    scontrol requeue Incomplete "$job"
elif $late; then
    echo "glassloop: error: The job's time is up and it has saved no new step, so it is not" \
        "requeued. Submit it with a longer --time, or give the save longer: see docs/scaling.md." >&2
fi
exit $status
