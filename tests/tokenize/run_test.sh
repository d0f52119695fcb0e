#!/usr/bin/env bash
# Runs the test of //tools/tokenize in the environment that Bazel had made for it.
set -euo pipefail

prefix=$(<"$1")
SHARD8_CACHE=$(dirname "$prefix") TOKENIZE=$PWD/$2 TRAIN=$PWD/$3 TMPDIR=$TEST_TMPDIR \
  exec "$prefix/bin/python" -I -B -X utf8 "$4"
