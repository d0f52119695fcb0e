#!/usr/bin/env bash
# Checks shard8 on this machine's GPUs. Exits with 0 if all passed, 1 on a failure, and 77 if it
# could not run. NVIDIA's libraries are looked for in LD_LIBRARY_PATH, CUDA_HOME and /usr/local/cuda.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")" || exit
export LD_LIBRARY_PATH=$PWD/lib:${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64

if ! reason=$(bin/gpu_benchmarks --probe 2>&1); then
  echo "SKIPPED, nothing was checked: $reason"
  exit 77
fi

failed=()
stage() {
  echo "== $1"
  timeout 1800 "${@:2}" || failed+=("$1")
}

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
tests=(bin/gpu_tests --filenames-as-tags --order=decl)
stage "suites, with all ranks on one GPU" env SHARD8_TEST_SHARE_GPU=1 "${tests[@]}" '~[contracts]~[cpu]'
stage "suites, on NCCL where each rank has a GPU" "${tests[@]}" '~[contracts]~[cpu]~[#threads_test]'
stage "what cuBLASLt accepts and refuses" "${tests[@]}" '[contracts]'
stage "the default training run" bin/train --device=cuda --out="$out"
stage "benchmarks" bin/gpu_benchmarks

if ((${#failed[@]} > 0)); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
echo "PASSED. The speed targets are reported above, and do not decide this."
