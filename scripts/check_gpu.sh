#!/usr/bin/env bash
# The GPU tests, with their learning runs, and then the speed tables. It needs no network and no installation.
#
#     scripts/check_gpu.sh WHEELS [TABLE...]
#
# Fill WHEELS first: pip download --no-deps -d WHEELS trl==1.12.0, and the same for trl.
set -euo pipefail
wheels=$(realpath "$1")
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD/pipeline:$PWD/labeling_ui:$PWD/configs${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

python3 -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no GPU')"
python3 -m pytest -q tests/gpu --confcutdir tests/gpu -n 4
[ $# -gt 1 ] || set -- "$1" ppo sample
python3 scripts/bench_speed.py --wheels "$wheels" "${@:2}"
