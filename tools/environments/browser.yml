# A real browser for tests/compare/browser_test.sh. Nothing else needs it.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13.16
  - selenium=4.51.0
  - geckodriver=0.37.1
  - firefox=157.0
  # Firefox links these even when it is headless, and its package does not say so.
  - gtk3=3.24.52
  - alsa-lib=1.2.16.1
  - dbus=1.16.2
