#!/usr/bin/env bash
# usage: pack.sh ARCHIVE BINARY...
set -euo pipefail

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/gpu_check
mkdir -p "$root/bin" "$root/lib" "$root/python/gpu_check"
install tools/gpu_check/run.sh "$root/run"
install -m644 tools/gpu_check/*.py "$root/python/gpu_check"
cp -rL --parents tests/train/parity tests/fp8/*.json tests/pipeline/deferred_receives.csv \
  tests/fsdp/checkpoint/format_1 "$root"
install "${@:2}" "$root/bin"

# All that comes from the pinned environment, which is where Abseil is; nothing of NVIDIA's or the
# system's.
needed=$(tools/dist/libraries.sh "${@:2}")
environment=$(dirname "$(grep -m1 /libabsl_status <<<"$needed")")
grep -F "$environment/" <<<"$needed" | xargs install -t "$root/lib"
grep -oE 'lib(cu|nccl|nvrtc)[^/]*$' <<<"$needed" >"$root/nvidia_libraries.txt"

tar -C "$stage" --sort=name --mtime=@0 --owner=0 --group=0 -c gpu_check | gzip -n >"$1"
