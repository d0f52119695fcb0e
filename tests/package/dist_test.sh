#!/usr/bin/env bash
# usage: dist_test.sh [BAZEL_FLAG...]
# Builds //:dist, unpacks it elsewhere, and uses it with the checkout and its environments hidden.
# shellcheck disable=SC2329  # `check` calls the functions.
set -euo pipefail
# shellcheck source=tests/package/checks.sh
source "$(dirname "${BASH_SOURCE[0]}")/checks.sh"
trap 'rm -rf "$scratch"' EXIT

cd "$checkout"
tools/bazel build --noshow_progress "$@" //:dist
environment=$(tools/env --prefix)
PATH=$(tools/env --name=dist --prefix)/bin:$PATH
root="$scratch/another folder/shard8"
mkdir "$scratch/another folder"
tar -xzf bazel-bin/tools/dist/shard8.tar.gz -C "$scratch/another folder"
cd "$scratch"

# shellcheck disable=SC2016  # The inner shell expands it.
hide=(unshare --map-root-user --mount sh -c
  'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"' -
  "$checkout" "$(dirname "$environment")")
if ! "${hide[@]}" true 2>/dev/null; then
  echo "No mount namespace: the checkout stays visible, and only the libraries' paths are checked"
  hide=()
fi
isolated() { "${hide[@]}" env -i PATH=/usr/bin:/bin "$@"; }

no_library_comes_from_the_environment() {
  ldd "$root"/bin/{train,train_mpi,plan,schedule} "$root"/lib/libshard8*.so >libraries
  grep -F "$root/bin/../lib/libabsl_status" libraries
  if grep -F -e 'not found' -e "$environment" libraries; then return 1; fi
}

the_main_job_runs() {
  isolated "$root/bin/train" --steps=5 >console
  grep 'in fp8' console
  grep '^Sample:' console
  [[ $(grep -c '"skipped":false' runs/*/metrics.jsonl) == 5 ]]
}

the_other_tools_run() {
  isolated "$root/bin/plan" --json | grep bytes
  isolated "$root/bin/schedule" 1f1b --format=csv | grep 0F0
  "$root/bin/compare" --json --no_html runs/* | grep '"runs"'
  "$root/bin/tokenize" --help
}

the_advice_and_the_manual_suit_the_archive() {
  mkdir with_tokenizer
  cp -r "$checkout"/tests/train/parity/even/* with_tokenizer
  touch with_tokenizer/tokenizer.json
  if isolated "$root/bin/train" --model=with_tokenizer 2>advice; then return 1; fi
  grep -F "'$root/bin/tokenize' --model=" advice
  cd "$root/share/doc/shard8/docs"
  grep '^train --model=small' training.md
  # The files and environments that the walk-through names, from where it says to run it.
  grep -oP 'share/doc/shard8/examples/[\w.]+' fine-tuning.md | (cd "$root" && xargs ls -d)
  grep -oP '^share/shard8/tools/env --name=\K\w+' fine-tuning.md |
    xargs -I NAME ls "$root/share/shard8/tools/environments/NAME.yml"
  grep -ohP '\]\((?!https:)\K[^)#\s]+(?=[)#])' ./*.md | xargs ls -d
}

# It is slow, so headers that passed with this compiler are not checked again.
every_header_compiles_alone() {
  cd "$root/include/shard8"
  local stamp
  stamp=$({ "$CXX" --version && find . -name '*.h' | sort | xargs sha256sum; } |
    cat - "$checkout"/tests/package/{checks,dist_test}.sh | sha256sum)
  stamp=$environment-passed/${stamp%% *}
  [[ ! -e $stamp ]] || return 0
  local header flags=(-std=c++20 -Wall -Wextra -Werror -iquote . -isystem ..)
  precompile_statusor "$scratch/statusor.h" "${flags[@]}"
  find . -name '*.h' -printf '%P\n' | grep -vE 'cuda|nccl' | while read -r header; do
    if reaches_statusor "$header"; then printf -- '-include %s ' "$scratch/statusor.h"; fi
    echo "$header"
  done | xargs -P "$(nproc)" -L 1 "$CXX" "${flags[@]}" -fsyntax-only -x c++
  install -D /dev/null "$stamp"
}

a_cmake_project_runs() {
  cp -r "$checkout/examples/consumer" consumer
  cmake -S consumer -B build -G Ninja -DCMAKE_PREFIX_PATH="$root"
  cmake --build build
  isolated build/on_cpus | learns
}

the_cmake_project_of_the_release_runs() {
  cmake -S "$checkout/tests/release/examples/consumer" -B release -G Ninja \
    -DCMAKE_PREFIX_PATH="$root"
  cmake --build release --target on_cpus
  isolated release/on_cpus | learns
}

the_documented_compiler_line_works() {
  cd consumer
  sed -n '/^g++ /,/^```/p' "$checkout/docs/using.md" | sed '$d; s/^g++/"$CXX"/' | SHARD8=$root bash
  isolated ./on_cpus | learns
}

both_run_under_mpirun() {
  mpirun -np 2 build/on_mpi | learns
  mpirun -np 2 "$root/bin/train" --steps=2 --ranks=3 --out=launched
  grep '"ranks": 2' launched/run.json
}

check no_library_comes_from_the_environment
check the_main_job_runs
check the_other_tools_run
check the_advice_and_the_manual_suit_the_archive
check every_header_compiles_alone
check a_cmake_project_runs
check the_cmake_project_of_the_release_runs
check the_documented_compiler_line_works
check both_run_under_mpirun
((failures == 0))
