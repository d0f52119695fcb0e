load("//config:rules.bzl", "shard8_library")
load("//tests:suite.bzl", "suite", "suites")

shard8_library(
    name = "probes",
    testonly = True,
    srcs = [
        "fp4_reference.cc",
        "quantized.cc",
    ],
    hdrs = [
        "fp4_reference.h",
        "lab.h",
        "probes.h",
        "quantized.h",
    ],
    kind = "tests",
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//fp8",
        "//tests/support",
    ],
)

suites(
    name = "fp8",
    data = [":fixtures"],
    suites = [
        suite(
            name = "fp8",
            srcs = [
                "cast_test.cc",
                "options_test.cc",
                "recipes_test.cc",
                "scaler_test.cc",
                "tokens_test.cc",
            ],
        ),
        suite(
            name = "fp4",
            srcs = ["fp4_test.cc"],
        ),
    ],
    deps = [
        ":probes",
        "//fp8",
        "//fp8:sharded_weights",
        "//third_party:json",
    ],
)

filegroup(
    name = "fixtures",
    srcs = [
        "fp4.json",
        "torchao.json",
    ],
    visibility = ["//tools/gpu_check:__pkg__"],
)

# Runs wherever the CUDA toolkit's headers are found. It needs no GPU.
suites(
    name = "vendor",
    suites = [
        suite(
            name = "vendor",
            srcs = ["vendor_test.cc"],
        ),
    ],
    deps = [
        ":probes",
        "//fp8:kernels",
        "//third_party:cuda_headers",
    ],
)
