#!/usr/bin/env bash
# The archive is small, complete and honest. The GPUs are hidden, so this runs the same anywhere.
set -euo pipefail

PATH=$(<"$2")/bin:$PATH
(($(stat -Lc %s "$1") < 60000000))
tar -C "$TEST_TMPDIR" -xzf "$1"
cd "$TEST_TMPDIR/gpu_check"
[[ -z $(find lib -name 'libcu*' -o -name 'libnccl*' -o -name 'libnvrtc*') ]]

# Every library that is not NVIDIA's or glibc's is in the archive.
for library in $(ldd bin/* | awk '$2 == "=>" { print $1 }' | sort -u); do
  [[ -e lib/$library || $library =~ ^lib(cu|nccl|nvrtc|(c|m|dl|rt|pthread)\.so) ]] ||
    { echo "$library is missing" && exit 1; }
done

grep -x libnccl.so.2 nvidia_libraries.txt

# The stages run each test once, and none of them names a file that has no tests.
count() {
  ./run --exec bin/gpu_tests --filenames-as-tags --list-tests "$1" | grep -oP '^[1-9]\d*(?= matching)'
}
evaluate() { PYTHONPATH=python python3 -B -c "from gpu_check.stages import *; print($1)"; }
set -f
for file in $(evaluate '*sum(FILES.values(), [])'); do count "[#${file}_test]"; done
left=$(count "$(evaluate NEVER)")
for choice in $(evaluate '*map(only, FILES), all_but(*FILES)'); do
  left=$((left - $(count "$choice")))
done
((left == 0))

code=0
output=$(CUDA_VISIBLE_DEVICES='' ./run) || code=$?
echo "$output"
[[ $code == 77 && $output == *"SKIPPED, nothing was checked: no GPU was found"* ]]
