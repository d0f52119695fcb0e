# The compiler of the sanitizer builds, which takes half of GCC's time there. It uses the C++
# standard library of build.yml.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-22=22.1.0
  - compiler-rt22=22.1.0
  - lld=22.1.0
