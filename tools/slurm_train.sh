#!/usr/bin/env bash
# GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS shape the job, and PORT sets its port.
set -eu
if [ $# -lt 4 ]; then
    echo "usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [arguments of mmext train]" >&2
    exit 2
fi
. "$(dirname "$0")/python.sh"
per_node=${GPUS_PER_NODE:-8}
read -ra srun_args <<<"${SRUN_ARGS:-}"
[ -z "${PORT:-}" ] || export MASTER_PORT=$PORT
exec srun --partition="$1" --job-name="$2" --kill-on-bad-exit=1 \
    --ntasks="${GPUS:-8}" --ntasks-per-node="$per_node" --gres="gpu:$per_node" \
    --cpus-per-task="${CPUS_PER_TASK:-5}" ${srun_args[@]+"${srun_args[@]}"} \
    "$PYTHON" -u -m mmext train "$3" --work-dir "$4" --launcher slurm "${@:5}"
