#!/usr/bin/env bash
# Runs //tools/schedule as a user would.
set -euo pipefail

tool=$PWD/$1
export BUILD_WORKING_DIRECTORY=$TEST_TMPDIR

prints() {
  local output
  output=$("$tool" "${@:2}")
  [[ $output == *"$1"* ]] || { echo "${*:2} printed: $output" && return 1; }
}

refuses() {
  local output code=0
  output=$("$tool" "${@:2}" 2>&1) || code=$?
  [[ $code == 1 && $output == *"$1"* ]] || { echo "${*:2} gave $code: $output" && return 1; }
}

prints "\
time    0   1   2   3   4
rank 0  0F0 0F1 .   .   0B0=
rank 1  .   1F0 1B0==== 1F1

time    5   6   7   8
rank 0  === .   0B1====
rank 1  1B1==== .   .
" 1f1b --ranks=2 --microbatches=2 --width=28
prints "Idle share: 27.3% of 33 units of time" 1f1b
prints "\
   0       1   27.3%                       4                    3
   1       1   27.3%                       3                    3" 1f1b --units_per_stage=3
prints "is not drawn" gpipe --ranks=1000
prints "--units_per_stage=1" --help
prints "1F0,1I0,1W0" zero_bubble --ranks=2 --microbatches=1 --format=csv

"$tool" interleaved --ranks=3 --format=lowered_csv >"$TEST_TMPDIR/lowered.csv"
prints "3SEND_B7" lowered.csv --format=csv
prints "$("$tool" interleaved --ranks=3)" lowered.csv

echo 0F0,0B0,0B0 >"$TEST_TMPDIR/bad.csv"
refuses "bad.csv: rank 0 (row 1): 0B0 is repeated" bad.csv
refuses "neither a file nor one of gpipe" 2f2b
refuses "name one schedule"
refuses "name one schedule" gpipe 1f1b
refuses "at least 1 rank" gpipe --ranks=0
refuses "--units_per_stage" gpipe --units_per_stage=0
refuses "--width" gpipe --width=0
refuses "--format" gpipe --format=json
