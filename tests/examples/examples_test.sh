#!/usr/bin/env bash
# usage: examples_test.sh FOLDER_OF_BINARIES
# Each example learns, and those that differ only in their schedule agree.
set -euxo pipefail

out=$TEST_TMPDIR
for example in custom_model pipeline_stages reduction_hook scheduler; do
  "$1/$example" >"$out/$example"
  awk -f tests/examples/learns.awk "$out/$example"
done
# The latest release's examples do not have these.
for example in experts muon tensor_parallel; do
  [[ $1 != examples ]] || "$1/$example" | awk -f tests/examples/learns.awk
done

agree() {
  paste "$out/$1" "$out/$2" | awk '($4 - $8) ^ 2 > (1e-4 * $4) ^ 2 { exit 1 }'
}
agree scheduler pipeline_stages
if agree scheduler reduction_hook; then exit 1; fi

"$1/resumable_sgd" "$out/checkpoints" >"$out/first"
awk -f tests/examples/learns.awk "$out/first"
"$1/resumable_sgd" "$out/checkpoints" | diff - <(tail -n 10 "$out/first")

"$1/percentile_recipe" --steps=2 --seq_len=8 --microbatch_size=1 --global_batch=2 \
  --out="$out/custom" >"$out/console"
grep -q '^Sample:' "$out/console"
grep -qF '"custom": "90th percentile of 64"' "$out/custom/run.json"
