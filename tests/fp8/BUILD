load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:suite.bzl", "suite")

cc_library(
    name = "probes",
    testonly = True,
    hdrs = ["probes.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//fp8",
        "//tests/support",
    ],
)

suite(
    name = "fp8",
    srcs = [
        "cast_test.cc",
        "scaler_test.cc",
    ],
    deps = [
        ":probes",
        "//fp8",
    ],
)

# Runs wherever the CUDA toolkit's headers are found. It needs no GPU.
suite(
    name = "vendor",
    srcs = ["vendor_test.cc"],
    deps = [
        ":probes",
        "//third_party:cuda_headers",
    ],
)
