#!/usr/bin/env bash
# Opens the page of //tools/compare in Firefox, which is installed on first use.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit

if COMPARE=$PWD/tools/compare/compare.sh \
  tools/env --name=browser python -E -s -B -X utf8 tests/compare/browser_test.py "$@"; then
  echo "browser PASSED"
else
  echo "browser FAILED"
  exit 1
fi
