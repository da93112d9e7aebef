#!/usr/bin/env bash
# Takes the same variables as dist_train.sh.
set -eu
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT GPUS [arguments of mmext test]" >&2; exit 2; }
. "$(dirname "$0")/python.sh"
exec "$PYTHON" -m mmext test "$1" "$2" --nproc "$3" "${@:4}"
