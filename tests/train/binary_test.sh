#!/usr/bin/env bash
# The training binary as a process: its defaults, paths and exit codes.
set -euo pipefail

train=$PWD/$1
cd "$TEST_TMPDIR"
mkdir caller
quick=(--steps=2 --seq_len=8 --microbatch_size=1 --global_batch=2)

# Exit code 1 also rules out a signal.
refused() {
  local reason=$1 code=0
  shift
  "$train" "$@" 2>errors || code=$?
  if [[ $code != 1 ]] || ! grep -qF -- "$reason" errors; then
    echo "train $*: exit code $code, expected 1 and \"$reason\" in: $(<errors)"
    exit 1
  fi
}

BUILD_WORKING_DIRECTORY=$PWD/caller "$train" "${quick[@]}" >output
grep -q '^step 2/2 ' output
grep -q '^Sample:' output
[[ $(cat caller/runs/*/metrics.jsonl | wc -l) == 2 ]]

SHARD8_MAX_CPU_ISA=avx2 "$train" "${quick[@]}" --out=held >output
if grep -q avx2 /proc/cpuinfo; then grep -qF 'CPU (AVX2)' output; fi

# A sanitizer's build has no kernels for AVX-512.
SHARD8_MAX_CPU_ISA=avx512_bf16 "$train" "${quick[@]}" --out=paired >output
if grep -qF 'CPU (AVX-512' output; then
  if grep -q avx512_bf16 /proc/cpuinfo; then grep -qF 'CPU (AVX-512 with BF16)' output; fi
  SHARD8_MAX_CPU_ISA=avx512 "$train" "${quick[@]}" --out=widened >output
  grep -qF 'CPU (AVX-512)' output
fi

"$train" --help >output
grep -qF -- '--seq_len=128' output

# Nobody reads the output, and the run still ends well.
"$train" "${quick[@]}" --out=piped | true
[[ $(wc -l <piped/metrics.jsonl) == 2 ]]

refused "absent.txt" --data=absent.txt
refused "--data is empty" --data=
refused "--data is empty" --data ""
SHARD8_MAX_CPU_ISA=avx3 refused "must be avx2, avx512, avx512_bf16 or amx" "${quick[@]}" --out=unknown_set
refused "stepz" --stepz=1
refused "steps" --steps=many
refused "unexpected argument" --shuffle false
[[ ! -e runs ]]
