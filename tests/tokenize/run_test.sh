#!/usr/bin/env bash
# Runs the tests of //tools/tokenize in the environment that Bazel had made for it. They share one
# process, which imports `transformers` once.
set -euo pipefail

prefix=$(<"$1")
unset PYTHONHOME
SHARD8_CACHE=$(dirname "$prefix") TOKENIZE=$PWD/$2 TRAIN=$PWD/$3 TMPDIR=$TEST_TMPDIR \
PYTHONPATH=$PWD/tools/tokenize \
  exec "$prefix/bin/python" -P -s -B -X utf8 -m unittest discover -s tests/tokenize -p '*_test.py' "${@:4}"
