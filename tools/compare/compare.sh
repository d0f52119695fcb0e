#!/usr/bin/env bash
# Starts the Python package in its own environment, which is created on first use.
set -euo pipefail

# Bazel's copy of this script is a link, to the file beside the package.
tools=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/..
unset PYTHONHOME
# The flags keep out the caller's modules and locale, and write no bytecode among the sources.
PYTHONPATH=$tools exec "$tools/env" --name=compare python -P -s -B -X utf8 -m compare "$@"
