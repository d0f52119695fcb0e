# Formatters and linters. Only tools/lint needs them.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - clang-22=22.1.0  # For the compiler headers that clang-tidy parses with.
  - clang-tools=22.1.0  # From 22 on it skips system headers, and is several times as fast.
  - clang-format=22.1.0
  - buildifier=8.5.1
  - shellcheck=0.11.0
  - ruff=0.16.9
  - mypy=2.3.0
