#!/usr/bin/env bash
# Checks shard8 on this machine's GPUs. Pass --help to see how.
set -euo pipefail
root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")

if ! command -v python3 >/dev/null; then
  echo "SKIPPED, nothing was checked: there is no python3"
  exit 77
fi
PYTHONPATH=$root/python${PYTHONPATH:+:$PYTHONPATH} exec python3 -B -u -m gpu_check "$@"
