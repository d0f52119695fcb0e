# What reads the GPU kernels' machine code, for //tests/cuda:machine_code_test.
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-cuobjdump=13.0
  - cuda-nvdisasm=13.0
