#!/usr/bin/env bash
# The archive is small, complete and honest. The GPUs are hidden, so this runs the same anywhere.
set -euo pipefail

(($(stat -Lc %s "$1") < 60000000))
tar -C "$TEST_TMPDIR" -xzf "$1"
cd "$TEST_TMPDIR/gpu_check"
[[ -z $(find lib -name 'libcu*' -o -name 'libnccl*') ]]

# Every library that is not NVIDIA's or glibc's is in the archive.
for library in $(ldd bin/* | awk '$2 == "=>" { print $1 }' | sort -u); do
  [[ -e lib/$library || $library =~ ^lib(cu|nccl|(c|m|dl|rt|pthread)\.so) ]] ||
    { echo "$library is missing" && exit 1; }
done

code=0
output=$(CUDA_VISIBLE_DEVICES='' ./run) || code=$?
echo "$output"
[[ $code == 77 && $output == "SKIPPED, nothing was checked: no GPU was found"* ]]
