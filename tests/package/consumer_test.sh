#!/usr/bin/env bash
# Builds and runs examples/consumer as an outside project would, and beside it the release's copy.
# It is compiled in one mode, WORKSPACE, and analysed in the others.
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

"$checkout/tests/package/offline_modules.sh" "$scratch/modules" \
  "$(cd "$checkout" && tools/bazel info install_base 2>/dev/null)" >"$scratch/bazelrc"
# It shares the checkout's disk cache, whose keys hold this path and so the compiler's version.
absl=$("$checkout/tools/env" --only=libabseil --prefix)
header=$absl-precompiled/$("$CXX" --version | sha256sum | cut -c1-12)/statusor.h
[[ -e $header.gch ]] || precompile_statusor "$header" -std=c++20 -fPIC -isystem "$absl/include"
cat "$(dirname "$bazel_prefix")/bazelrc" - >>"$scratch/bazelrc" <<END
build '--cxxopt=-include$header' --cxxopt=-Winvalid-pch
END
for mode in workspace bzlmod; do
  cp -r "$checkout/examples/consumer" "$scratch/$mode"
  cp -r "$checkout/tests/release/examples/consumer" "$scratch/$mode/release"
  sed -i "s|GIT_URL|file://$repository|; s|COMMIT|$(git -C "$repository" rev-parse HEAD)|" \
    "$scratch/$mode"/{,release/}{WORKSPACE,MODULE.bazel}
  cat "$scratch/bazelrc" - <<<"common --config=$mode" >"$scratch/$mode/.bazelrc"
done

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
  bazel build //release:on_{cpus,cpus_test,mpi}
  bazel-bin/release/on_cpus | learns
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

# Each project can also supply its own libraries.
own=$scratch/own
mkdir -p "$own/absl_include"
ln -s "$absl/include/absl" "$own/absl_include"
absl_linkopts=(-L"$absl/lib" "-Wl,-rpath,$absl/lib,--push-state,--as-needed" "$absl"/lib/libabsl_*.so)
cuda=${CUDA_HOME:-}
if [[ -z $cuda ]] && nvcc=$(type -P nvcc); then cuda=$(dirname "$(realpath "$nvcc")")/..; fi
sed "s|%{absl_linkopts}|${absl_linkopts[*]} -Wl,--pop-state|; s|%{cuda}|$cuda|" \
  "$checkout/tests/package/own_libraries.BUILD" >"$own/BUILD"
[[ -z $cuda ]] || ln -s "$cuda/include" "$own/cuda_include"
printf '#!/bin/sh\nexec "%s/bin/nvcc" "$@"\n' "$cuda" | install /dev/stdin "$own/nvcc"
for mode in workspace bzlmod; do cp -a "$own" "$scratch/$mode"; done
echo "build --@shard8//config:absl=//own:absl" >>"$scratch/bzlmod/.bazelrc"
# .ci/run compiles the checkout for 9.0, so this takes the other default architecture.
cuda_only=(--@shard8//config:{enable_cuda,enable_cpu=false,cuda_archs=89})
for library in cuda nccl nvcc; do cuda_only+=("--@shard8//config:$library=//own:$library"); done

cuda_only_with_own_libraries() {
  cd "$scratch/workspace"
  bazel build "${cuda_only[@]}" //:on_gpus //release:on_gpus @shard8//comm/threads
  if ldd bazel-bin/on_gpus | grep -E 'dnnl|mpi|hwy|not found'; then return 1; fi
  bazel-bin/on_gpus >output 2>errors || true
  learns <output || grep 'no GPU was found' errors

  cd "$scratch/bzlmod"
  bazel build "${cuda_only[@]}" --nobuild //:on_gpus @shard8//comm/threads
  for library in absl cuda highway mpi; do
    if was_fetched "shard8_$library"; then return 1; fi
  done
}

# Sources have other paths under bzlmod, so one library is compiled, on the project's own Abseil.
bzlmod_from_git() {
  cd "$scratch/bzlmod"
  bazel build @shard8//device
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
