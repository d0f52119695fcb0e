# PyTorch and torchao, to remake the fixtures and to check exports. No build or test needs it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - transformers=5.9.0
  - safetensors=0.7.0
  - accelerate=1.13.0  # transformers needs it to open an FP8 folder.
  - pip
  - pip:
      - torchao==0.18.0
