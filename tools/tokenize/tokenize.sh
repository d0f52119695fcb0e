#!/usr/bin/env bash
# Starts the script in its own environment, which is created on first use.
set -euo pipefail

# Bazel's copy of this script is a link, to the file beside the Python one.
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# The flags keep out the caller's modules and locale.
exec "$here/../env" --name=tokenize python -I -X utf8 "$here/text_to_shards.py" "$@"
