#!/usr/bin/env bash
# NNODES, NODE_RANK, MASTER_ADDR and PORT join several machines. Without GPUs, ranks share the CPU.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 CONFIG GPUS [arguments of mmext train]" >&2; exit 2; }
. "$(dirname "$0")/python.sh"
exec "$PYTHON" -m mmext train "$1" --nproc "$2" "${@:3}"
