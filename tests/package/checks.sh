#!/usr/bin/env bash
# Sourced by the tests here. They start Bazel or CMake themselves, so they are no Bazel tests.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d)
failures=0

# Runs a function, which ends at its first failing command, and prints a line for it.
check() {
  local start=$SECONDS
  set +e
  (
    set -ex
    "$1"
  ) >"$scratch/log" 2>&1
  local code=$?
  set -e
  if ((code == 0)); then
    echo "$1 PASSED in $((SECONDS - start)) s"
  else
    tail -n 50 "$scratch/log"
    echo "$1 FAILED"
    failures=$((failures + 1))
  fi
}

mpirun() {
  "$checkout/tools/env" --prefix | install -D /dev/stdin "$scratch/runfiles/shard8_build/prefix"
  TEST_SRCDIR=$scratch/runfiles TEST_TMPDIR=$scratch "$checkout/tests/support/mpirun.sh" "$@"
}

learns() { awk -f "$checkout/tests/examples/learns.awk"; }

# Users bring their own compiler, so these tests take the system's if it is new enough.
if version=$(g++ -dumpversion 2>/dev/null) && ((${version%%.*} >= 12)); then
  CC=$(type -P gcc)
  CXX=$(type -P g++)
else
  CC=$("$checkout/tools/env" --prefix)/bin/x86_64-conda-linux-gnu-gcc
  CXX=${CC%gcc}g++
fi
export CC CXX

# usage: precompile_statusor HEADER FLAG...
# Most of the time to compile a small file goes to one header of Abseil's. `-include HEADER` saves it.
precompile_statusor() {
  echo '#include "absl/status/statusor.h"' | install -Dm644 /dev/stdin "$1"
  "$CXX" "${@:2}" "$1" -o "$1.$$" && mv "$1.$$" "$1.gch"
}

reaches_statusor() { [[ $("$CXX" -MM -MG -nostdinc -iquote . "$1") == *statusor.h* ]]; }
