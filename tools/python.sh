# Sourced by the launch scripts. Sets ROOT, and PYTHON: yours if it has mmdet, else `make env`'s.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python
    has_mmdet='import importlib.util as u, sys; sys.exit(not u.find_spec("mmdet"))'
    if [ -x "$ROOT/.envs/classic/bin/python" ] && ! python -c "$has_mmdet" 2>/dev/null; then
        PYTHON=$ROOT/.envs/classic/bin/python
    fi
fi
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
