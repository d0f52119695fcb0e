# Bazel pins an older Abseil than ours, so it has a prefix of its own.
channels: [conda-forge, nodefaults]
dependencies:
  - bazel=7.7.1
