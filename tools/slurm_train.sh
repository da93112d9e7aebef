#!/usr/bin/env bash
# GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS shape the job, and PORT sets its port.
# WARN_SECONDS before its time limit the job saves, and goes back into the queue.
# Slurm requeues only batch jobs, so outside a job this script submits itself as one.
set -eu
if [ $# -lt 4 ]; then
    echo "usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [arguments of mmext train]" >&2
    exit 2
fi
. "$(dirname "$0")/python.sh"
per_node=${GPUS_PER_NODE:-8}
read -ra srun_args <<<"${SRUN_ARGS:-}"
[ -z "${PORT:-}" ] || export MASTER_PORT=$PORT
shape=(
    --partition="$1" --job-name="$2" --ntasks="${GPUS:-8}" --ntasks-per-node="$per_node"
    --cpus-per-task="${CPUS_PER_TASK:-5}" ${srun_args[@]+"${srun_args[@]}"}
)
if [[ ${SRUN_ARGS:-} != *--gpus-per-task* ]]; then
    shape=(--gres="gpu:$per_node" "${shape[@]}")
elif [[ $SRUN_ARGS != *--gpu-bind* && $SRUN_ARGS != *--tres-bind* ]]; then
    shape+=(--gpu-bind=none) # Or Slurm hides the other tasks' GPUs, which NCCL must reach.
fi
warning=--signal=USR1@${WARN_SECONDS:-180}
export PYTHON MMEXT_JOB=${MMEXT_JOB:-$HOSTNAME.$$.$(date +%s)}
train=(--kill-on-bad-exit=1 "${shape[@]}" "$PYTHON" -u -m mmext train "$3" --work-dir "$4")
train+=(--launcher slurm "${@:5}")

restarts=0 work_dir=$4
[[ " ${*:5} " =~ \ --max-restarts[\ =]([0-9]+)\  ]] && restarts=$((10#${BASH_REMATCH[1]}))

# Runs srun, and again after a failure, unless the ranks report that this would not help.
run_with_restarts() {
    if [ "$restarts" = 0 ]; then
        srun "$@"
        return
    fi
    mkdir -p "$work_dir"
    export MMEXT_MAX_RESTARTS=$restarts MMEXT_ATTEMPT MMEXT_REPORTS
    MMEXT_REPORTS=$(mktemp -d "$work_dir/.reports.XXXXXX")
    for ((MMEXT_ATTEMPT = 0; MMEXT_ATTEMPT <= restarts; MMEXT_ATTEMPT++)); do
        srun "$@" && ended=0 || ended=$?
        if [ -e "$MMEXT_REPORTS/mmext.stopped" ]; then # A rank may have been killed as it saved.
            ended=$((128 + $(cat "$MMEXT_REPORTS/mmext.stopped")))
            break
        fi
        if [ "$ended" = 0 ] || [ -e "$MMEXT_REPORTS/mmext.mistake" ] || [ -e "$MMEXT_REPORTS/mmext.unscored" ]; then
            break
        fi
    done
    rm -rf "$MMEXT_REPORTS"
    return "$ended"
}

if [ -n "${SLURM_JOB_ID:-}" ]; then
    status=0
    run_with_restarts "${train[@]}" || status=$?
    was_warned=$((status == 128 + $(kill -l USR1)))
    if [ "$was_warned" = 1 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_REQUEUES:-100}" ]; then
        scontrol requeue "$SLURM_JOB_ID" || true # Slurm refuses for an interactive job.
    fi
    exit "$status"
fi

printf -v itself '%q ' "$ROOT/tools/slurm_train.sh" "$@"
submit=(--requeue "$warning" --open-mode=append "${shape[@]}" --wrap "exec bash -c \"\$MMEXT_RUN\"")
export MMEXT_RUN="exec $itself"
if ! refusal=$(sbatch --test-only "${submit[@]}" 2>&1); then
    printf '%s\n' "$refusal" 'sbatch will not take this job, so srun runs it, without a requeue.' >&2
    [ "$restarts" != 0 ] || exec srun "$warning" "${train[@]}"
    run_with_restarts "$warning" "${train[@]}"
    exit
fi

mkdir -p "$4"
log=$4/slurm-$MMEXT_JOB.out
touch "$log"
# Slurm reads a % in a file's name as a pattern.
exec {submitted}< <(trap '' INT TERM; exec sbatch --parsable --wait --output="${log//%/%%}" "${submit[@]}")
waiter=$!
read -r job <&"$submitted"
job=${job%%;*}
echo "Job $job writes to $log. Ctrl-C stops it with a checkpoint; it outlives this terminal." >&2
(trap '' INT TERM; exec tail -n +1 --pid="$waiter" -f "$log") &
shown=$!

stopped_by=
stop() {
    # The ranks save at the first signal, and end at once at a second Ctrl-C.
    if [ "$(squeue -h -j "$job" -o %T)" != RUNNING ] || ! scancel --signal="$1" "$job" ||
        [ -n "$stopped_by" ]; then
        scancel "$job" || true
    fi
    stopped_by=$1
}
trap 'stop INT' INT
trap 'stop TERM' TERM
trap 'scancel --signal=USR1 "$job"' USR1
# A signal ends a wait early.
while kill -0 "$shown" 2>/dev/null; do wait "$shown" || true; done
status=0
wait "$waiter" || status=$?
[ -z "$stopped_by" ] || status=$((128 + $(kill -l "$stopped_by")))
exit "$status"
