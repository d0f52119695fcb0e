#!/usr/bin/env bash
# usage: run_python.sh PYTHON_PREFIX_FILE TEST
set -euo pipefail

exec "$(<"$1")/bin/python" -E -s -B -X utf8 "$2" --durations=3
