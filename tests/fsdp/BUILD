load("//config:rules.bzl", "shard8_library")
load("//tests:suite.bzl", "suite", "suites")

shard8_library(
    name = "toy",
    testonly = True,
    srcs = ["toy.cc"],
    hdrs = ["toy.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//fsdp",
        "//tests/support",
        "//third_party:absl",
    ],
)

suites(
    name = "fsdp",
    suites = [
        suite(
            name = "fsdp",
            srcs = [
                "adamw_test.cc",
                "agreement_test.cc",
                "fp8_weights_test.cc",
                "muon_test.cc",
                "policies_test.cc",
                "random_models_test.cc",
                "reduction_test.cc",
                "residency_test.cc",
                "storage_test.cc",
                "trigger_test.cc",
            ],
            back_ends = [
                "cpu",
                "sim",
                "shared_sim",
            ],
            tags = ["concurrency"],
        ),
        suite(
            name = "access",
            srcs = ["access_test.cc"],
            back_ends = [
                "cpu",
                "mpi",
                "sim",
            ],
            tags = ["concurrency"],
        ),
        suite(
            name = "narrow",
            srcs = ["narrow_test.cc"],
        ),
        suite(
            name = "long_run",
            srcs = ["long_run_test.cc"],
            back_ends = ["cpu"],
        ),
        suite(
            name = "retry",
            srcs = ["retry_test.cc"],
            back_ends = ["cpu"],
        ),
    ],
    deps = [
        ":toy",
        "//device:split_mix",
        "//device/cpu",
        "//fsdp",
        "//fsdp:optimizer_kernels",
        "//tests/fp8:probes",
    ],
)
