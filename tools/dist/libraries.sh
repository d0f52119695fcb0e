#!/usr/bin/env bash
# usage: libraries.sh BINARY...
# Prints the paths of the shared libraries that these load, each once.
set -euo pipefail

ldd "$@" | awk '$2 == "=>" { print $3 }' | sed 's|\(/\.\)*/|/|g' | sort -u
