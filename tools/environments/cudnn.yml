# The headers of cuDNN's C++ frontend, which NVIDIA ships in a wheel. Only --config=cudnn and
# tools/lint need them.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13.16
  - pip
  - pip:
      - nvidia-cudnn-frontend==1.23.0
