#!/usr/bin/env bash
# Starts the script in its own environment, which is created on first use.
set -euo pipefail

# Bazel's copy of this script is a link, to the file beside the Python one.
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# With glibc's own threshold, each piece of a long document leaves 40 MB of holes in the heap.
export MALLOC_MMAP_THRESHOLD_=1048576
# The flags keep out the caller's modules and locale, and write no bytecode among the sources.
exec "$here/../env" --name=tokenize python -E -s -B -X utf8 "$here/text_to_shards.py" "$@"
