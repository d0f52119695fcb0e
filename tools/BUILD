exports_files([
    "env",
    "environments/compare.yml",
])

alias(
    name = "gpu_check",
    testonly = True,
    actual = "//tools/gpu_check:archive",
)
