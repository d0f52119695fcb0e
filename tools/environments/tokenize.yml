# What //tools/tokenize and its test run on. Nothing else needs it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13.16
  - tokenizers=0.22.2
  - huggingface_hub=1.32.0  # `tokenizers` needs it, and its `hf` command downloads models.
