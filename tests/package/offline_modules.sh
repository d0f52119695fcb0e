#!/usr/bin/env bash
# usage: offline_modules.sh FOLDER INSTALL_BASE
# Fills FOLDER with stand-ins for what a consumer's Bazel would download, and prints the lines of a
# bazelrc that uses them.
set -euo pipefail

cp -r "$(dirname "${BASH_SOURCE[0]}")/../../third_party/offline" "$1"
cp -r "$2/platforms" "$1"
cd "$1"

for name in bazel_skylib rules_{cc,license,python}; do
  echo "common:workspace --override_repository=$name=$PWD/$name"
done
for name in apple_support buildozer platforms protobuf rules_{cc,java,license,proto,python} zlib; do
  mkdir -p "$name"
  echo "module(name = '$name')" >"$name/MODULE.bazel"
  echo "common:bzlmod --override_module=$name=$PWD/$name"
done
cat >>platforms/MODULE.bazel <<'END'
bazel_dep(name = "rules_license")
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")
END

mkdir registry
echo "common --repository_disable_download --noshow_progress --test_output=errors"
echo "common:workspace --noenable_bzlmod"
echo "common:bzlmod --enable_bzlmod --lockfile_mode=off --registry=file://$PWD/registry"
