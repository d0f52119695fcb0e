load("//config:defs.bzl", "NEEDS_LIBTORCH")
load("//third_party:libtorch.bzl", "libtorch_test")

libtorch_test(
    name = "libtorch_test",
    size = "small",
    srcs = [
        "checkpoint_test.cc",
        "errors_test.cc",
        "fp8_linear_test.cc",
        "harness.cc",
        "harness.h",
        "memory_test.cc",
        "models_test.cc",
        "patterns_test.cc",
    ],
    kind = "tests",
    deps = [
        "//comm",
        "//comm/threads",
        "//device/cpu",
        "//fsdp",
        "//fsdp/checkpoint",
        "//fsdp/libtorch",
        "//tests/support",
        "//tests/support:cpu_back_end",
        "//tests/support:expect",
        "//third_party:catch2",
    ],
)

sh_test(
    name = "example_test",
    size = "small",
    srcs = ["example_test.sh"],
    args = ["$(rootpath //examples/libtorch)"],
    data = ["//examples/libtorch"],
    target_compatible_with = NEEDS_LIBTORCH,
)

exports_files(
    ["example_test.sh"],
    visibility = ["//tests:__subpackages__"],
)
