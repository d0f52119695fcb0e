#!/usr/bin/env bash
# Builds and runs examples/consumer as an outside project would, and beside it the release's copy.
# Under WORKSPACE it has the CPU back end and our libraries, and under bzlmod CUDA and its own.
# Other combinations are only analysed.
# shellcheck disable=SC2329  # `check` calls the functions.
set -euo pipefail
# shellcheck source=tests/package/checks.sh
source "$(dirname "${BASH_SOURCE[0]}")/checks.sh"

unset SHARD8_PREFIX
bazel_prefix=$("$checkout/tools/env" --name=bazel --prefix)
bazel() {
  JAVA_HOME=$bazel_prefix/lib/jvm "$bazel_prefix/bin/bazel-real" --max_idle_secs=300 \
    --output_user_root="$bazel_prefix/share/bazel" --output_base="$PWD.out" \
    --host_jvm_args=-XX:TieredStopAtLevel=1 --nosystem_rc --nohome_rc "$@"
}
was_fetched() { compgen -G "$PWD.out/external/*$1" >/dev/null; }
clean_up() {
  for project in "$scratch"/*.out; do (cd "${project%.out}" && bazel shutdown) || true; done
  chmod -R u+w "$scratch" && rm -rf "$scratch"
}
trap clean_up EXIT

# This tree as a git repository and an archive, without what only our own builds may use.
repository=$scratch/shard8
mkdir "$repository"
git -C "$checkout" ls-files -z --cached --others --exclude-standard -- \
  ':!.bazelrc' ':!third_party/offline' ':!third_party/precompiled' ':!tests' |
  tar -C "$checkout" --null --ignore-failed-read -cT - | tar -xC "$repository"
git -C "$repository" init --quiet
git -C "$repository" add --all
git -C "$repository" -c user.name=test -c user.email= -c commit.gpgsign=false commit -qm snapshot
git -C "$repository" archive --output="$scratch/shard8.tar.gz" HEAD

cache=$(dirname "$bazel_prefix")
{
  "$checkout/tests/package/offline_modules.sh" "$scratch/modules" \
    "$(cd "$checkout" && tools/bazel info install_base 2>/dev/null)"
  cat "$cache/bazelrc" # For the checkout's disk cache.
  # The sandbox has a /tmp of its own, which would hide the precompiled headers of a cache there.
  echo "build '--sandbox_add_mount_pair=$cache'"
  grep -e --copt=--param "$checkout/.bazelrc" # Only makes GCC quicker.
} >"$scratch/bazelrc"
for mode in workspace bzlmod; do
  cp -r "$checkout/examples/consumer" "$scratch/$mode"
  cp -r "$checkout/tests/release/examples/consumer" "$scratch/$mode/release"
  sed -i "s|GIT_URL|file://$repository|; s|COMMIT|$(git -C "$repository" rev-parse HEAD)|" \
    "$scratch/$mode"/{,release/}{WORKSPACE,MODULE.bazel}
  cat "$scratch/bazelrc" - <<<"common --config=$mode" >"$scratch/$mode/.bazelrc"
done

# usage: precompile_for MODE FLAG...
# The header's path is in the keys of the disk cache, and brings the compiler's version into them.
absl=$("$checkout/tools/env" --only=libabseil --prefix)
precompile_for() {
  local header
  header=$absl-precompiled/$({ "$CXX" --version && echo "$*"; } | sha256sum | cut -c1-12)/statusor.h
  [[ -e $header.gch ]] || precompile_statusor "$header" -std=c++20 -isystem "$absl/include" "${@:2}"
  echo "build '--cxxopt=-include$header' --cxxopt=-Winvalid-pch" >>"$scratch/$1/.bazelrc"
}
precompile_for workspace -fPIC
precompile_for bzlmod -DNDEBUG
# `-c opt` links other kinds of objects, and needs no optimising to show that.
echo build -c opt --copt={-O0,-U_FORTIFY_SOURCE} >>"$scratch/bzlmod/.bazelrc"

no_source_needs_the_precompiled_header() {
  cd "$repository"
  git ls-files {comm,device,fp8,fsdp,io,pipeline}'/*.cc' ':!*libtorch*' | while read -r source; do
    reaches_statusor "$source" || "$CXX" -std=c++20 -fsyntax-only -iquote . \
      -isystem "$("$checkout/tools/env" --prefix)/include" ${cuda:+"-isystem$cuda/include"} "$source"
  done
}

workspace_from_git() {
  cd "$scratch/workspace"
  bazel test //:on_cpus_test
  bazel run //:on_cpus | learns
  bazel build @shard8//{device,comm,fp8,fsdp,fsdp/checkpoint,pipeline}
  was_fetched shard8_absl
  if was_fetched shard8_mpi || was_fetched shard8_cuda; then return 1; fi
  bazel build //:on_mpi
}

the_consumer_of_the_release() {
  cd "$scratch/workspace"
  bazel test //release:on_{cpus,cpus_test,mpi}
  bazel-bin/release/on_cpus | learns
  mpirun -np 2 bazel-bin/release/on_mpi | learns
}

# Exact results depend on it, and no test here would notice its absence.
every_source_has_our_flags() {
  cd "$scratch/workspace"
  local libraries='@shard8//comm/... + @shard8//fsdp + @shard8//tools/train + @shard8//tools/plan'
  bazel aquery "mnemonic(CppCompile, deps($libraries))" >actions
  grep -c '^action' actions
  [[ $(grep -c '^action' actions) == $(grep -c -e -ffp-contract=off actions) ]]
}

a_switched_off_back_end_is_named() {
  cd "$scratch/workspace"
  if bazel build //:on_gpus 2>errors; then return 1; fi
  grep enable_cuda_is_off errors
}

# The bzlmod project supplies its own libraries.
own=$scratch/bzlmod/own
mkdir -p "$own/absl_include"
ln -s "$absl/include/absl" "$own/absl_include"
absl_linkopts=(-L"$absl/lib" "-Wl,-rpath,$absl/lib,--push-state,--as-needed" "$absl"/lib/libabsl_*.so)
cuda=${CUDA_HOME:-}
if [[ -z $cuda ]] && nvcc=$(type -P nvcc); then cuda=$(dirname "$(realpath "$nvcc")")/..; fi
sed "s|%{absl_linkopts}|${absl_linkopts[*]} -Wl,--pop-state|; s|%{cuda}|$cuda|" \
  "$checkout/tests/package/own_libraries.BUILD" >"$own/BUILD"
for library in absl cuda nccl nvcc; do
  echo "build --@shard8//config:$library=//own:$library" >>"$scratch/bzlmod/.bazelrc"
done

cuda_only_with_own_libraries() {
  cd "$scratch/bzlmod"
  ln -s "$cuda/include" own/cuda_include
  printf '#!/bin/sh\nexec "%s/bin/nvcc" "$@" -Xcicc=-O0 -Xptxas=-O0\n' "$cuda" |
    install /dev/stdin own/nvcc
  sed -i 's|"@shard8//comm/nccl",|& "@shard8//comm/threads",|' BUILD # It works without the CPU too.
  bazel build //{,release}:on_gpus --@shard8//config:{enable_cuda,enable_cpu=false,cuda_archs=89}
  for library in absl cuda highway mpi; do
    if was_fetched "shard8_$library"; then return 1; fi
  done
  if ldd bazel-bin/on_gpus | grep -E 'dnnl|mpi|hwy|not found'; then return 1; fi
  bazel-bin/on_gpus >output 2>errors || true
  learns <output || grep 'no GPU was found' errors
}

bzlmod_from_git() {
  cd "$scratch/bzlmod"
  bazel build --nobuild //{,release}:on_cpus @shard8//{pipeline,fsdp/checkpoint,tools/train}
}

# The sources are the same, so it is enough that Bazel finds every file and dependency. This
# starts from the release's WORKSPACE and MODULE.bazel.
both_modes_from_an_archive() {
  local sum url=file://$scratch/shard8.tar.gz
  sum=$(sha256sum <"$scratch/shard8.tar.gz" | cut -d' ' -f1)
  cd "$scratch/workspace"
  cp release/WORKSPACE .
  sed -i "s|git.bzl|http.bzl|; s|git_repository|http_archive|; s|commit = .*|sha256 = '$sum',|
    s|remote = .*|url = '$url',|" WORKSPACE
  bazel build --distdir="$scratch" --repository_cache= --nobuild //:on_cpus
  sum=$(printf %s "$sum" | tr a-f A-F | basenc --base16 --decode | base64)
  cd "$scratch/bzlmod"
  cp release/MODULE.bazel .
  sed -i "s|git_override|archive_override|; s|commit = .*|integrity = 'sha256-$sum',|
    s|remote = .*|urls = ['$url'],|" MODULE.bazel
  bazel build --distdir="$scratch" --repository_cache= --nobuild //:on_cpus
}

check workspace_from_git
check no_source_needs_the_precompiled_header
check the_consumer_of_the_release
check every_source_has_our_flags
check a_switched_off_back_end_is_named
if [[ -n $cuda ]]; then
  check cuda_only_with_own_libraries
else
  echo "No CUDA toolkit: the CUDA-only consumer was not built"
fi
check bzlmod_from_git
check both_modes_from_an_archive
((failures == 0))
