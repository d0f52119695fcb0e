# The compiler and the libraries that shard8 links.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-64=14.3.0
  - libabseil=20260526.0
  - catch2=3.16.0
  - onednn=3.13.4=threadpool*
  - libhwy=1.4.0
  - nlohmann_json=3.12.0
  - openmpi=5.0.11
  - benchmark=1.9.5
