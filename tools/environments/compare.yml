# What //tools/compare and its tests run on. Nothing else needs it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13.16
  - plotly=7.1.0
  - msgspec=0.22.0  # Checks types as it parses, and is several times as fast as `json`.
  - tensorboard=2.20.0  # Writes the event files. It needs no TensorFlow.
