# What //tools/tokenize and its test run on. Nothing else needs it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13.16
  - transformers=5.9.0  # As in pytorch.yml.
  - tokenizers=0.22.2
  - huggingface_hub=1.32.0  # `transformers` needs it, and its `hf` command downloads models.
  - jinja2=3.1.6  # For chat templates.
  # `transformers` reads a tokenizer.model with these two.
  - sentencepiece-python=0.2.1
  - protobuf=6.33.5
  # Parquet, Arrow and Zstandard. `pyarrow` would add query engines that nothing here uses.
  - pyarrow-core=24.0.0=*cpu
  - libparquet=24.0.0
