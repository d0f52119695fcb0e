#!/usr/bin/env bash
# Runs a Python test of //tools/compare in the environment that Bazel had made for it.
set -euo pipefail

prefix=$(<"$1")
SHARD8_CACHE=$(dirname "$prefix") COMPARE=$PWD/$2 TMPDIR=$TEST_TMPDIR \
  exec "$prefix/bin/python" -E -s -B -X utf8 "$3"
