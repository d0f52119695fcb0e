#!/usr/bin/env bash
# usage: headers=FILES docs=FILES pack.sh ARCHIVE BUILD_PREFIX_FILE DIST_PREFIX_FILE BINARY...
set -euo pipefail
shopt -s extglob

environment=$(<"$2")
PATH=$(<"$3")/bin:$PATH
binaries=("${@:4}")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/shard8
mkdir -p "$root"/{bin,include/shard8,lib/cmake/shard8,share/shard8,share/doc/shard8}

# shellcheck disable=SC2086,SC2154  # The rule passes lists of files.
{
  cp -L --parents $headers "$root/include/shard8"
  cp -L --parents $docs "$root/share/doc/shard8"
}
# In the archive, the manual's commands call its own programs.
tools='train|plan|schedule|compare|tokenize'
sed -i -E -e "s,tools/bazel run //tools/($tools)( --( |$))?,\1 ,; s,bazel-bin/tools/($tools)/\1,\1," \
  -e "s,\`//tools/($tools)( --)?([ \`]),\`\1\3,g" \
  -e 's,^tools/env --name=(tokenize|transformers),share/shard8/&,; s,^From the repository.s root,From the unpacked folder,' \
  -e 's, examples/(ask.py|radio.jsonl), share/doc/shard8/examples/\1,' \
  "$root"/share/doc/shard8/{README.md,docs/!(compatibility).md}
sed -i '2a Put bin/ on your PATH. Commands that begin with tools/ need a checkout of the sources.\n' \
  "$root/share/doc/shard8/README.md"
cp -L tools/dist/shard8-config.cmake "$root/lib/cmake/shard8"

# The Python tools install their own environments on first use.
cp -rL --parents tools/{env,environments,compare,tokenize} "$root/share/shard8"
for tool in compare tokenize; do
  ln -s "../share/shard8/tools/$tool/$tool.sh" "$root/bin/$tool"
done

for binary in "${binaries[@]}"; do
  [[ $binary == *.so ]] && folder=lib || folder=bin
  install -s "$binary" "$root/$folder"
  # shellcheck disable=SC2016  # The loader expands it.
  patchelf --set-rpath '$ORIGIN/../lib:/usr/local/cuda/lib64' "$root/$folder/${binary##*/}"
done

# What a program that includes our headers compiles and links with.
cp -r "$environment"/include/{absl,mpi.h,mpi_portable_platform.h} "$root/include"
cp -r "$environment/lib/cmake/absl" "$root/lib/cmake"
cp -P "$environment"/lib/libabsl_*.so* "$root/lib"

# All else that comes from the pinned environment; nothing of NVIDIA's or the system's. These find
# each other relative to themselves.
tools/dist/libraries.sh "${binaries[@]}" | grep -F "$environment/" | grep -v /libabsl_ |
  xargs install -t "$root/lib"

# The packages that those files are from, with the names of their licences.
bundled=$(cd "$root/lib" && printf '"lib/%s"\n' *.so.*)
grep -lF "$bundled" "$environment"/conda-meta/*.json |
  while read -r package; do
    echo "$(basename "$package" .json): $(sed -n 's/^ *"license": *"\(.*\)",*$/\1/p' "$package")"
  done >"$root/share/doc/shard8/BUNDLED"

tar -C "$stage" --sort=name --mtime=@0 --owner=0 --group=0 --mode=go=u-w -c shard8 | gzip -n >"$1"
