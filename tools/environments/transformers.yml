# What opens a fine-tuned model or its adapter, as its users would. No build or test needs it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  # These four are as in pytorch.yml.
  - pytorch-cpu=2.14.1
  - transformers=5.9.0
  - safetensors=0.7.0
  - accelerate=1.13.0
  - pip
  - pip:
      - peft==0.21.2
