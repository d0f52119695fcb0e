load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:suite.bzl", "TEST_COPTS", "suite")

cc_library(
    name = "run",
    testonly = True,
    srcs = ["run.cc"],
    hdrs = ["run.h"],
    copts = TEST_COPTS,
    data = [":fixtures"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//tests/support",
        "//third_party:absl",
        "//third_party:json",
        "//tools/train:parts",
        "//tools/train:trainer",
    ],
)

filegroup(
    name = "fixtures",
    srcs = glob(["parity/**"]),
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
)

suite(
    name = "parity",
    srcs = ["parity_test.cc"],
    sim_tags = ["long_runs"],
    tags = ["concurrency"],
    deps = [":run"],
)

suite(
    name = "trainer",
    srcs = [
        "fp8_config_test.cc",
        "inputs_test.cc",
        "launcher_test.cc",
        "trainer_test.cc",
    ],
    back_ends = ["cpu"],
    deps = [":run"],
)

suite(
    name = "failures",
    srcs = ["failures_test.cc"],
    back_ends = ["cpu"],
    tags = ["concurrency"],
    deps = [":run"],
)

suite(
    name = "trace",
    srcs = ["trace_test.cc"],
    back_ends = [
        "cpu",
        "sim",
        "shared_sim",
    ],
    sim_tags = ["long_runs"],
    deps = [":run"],
)

suite(
    name = "pipeline",
    srcs = ["pipeline_test.cc"],
    sim_tags = ["long_runs"],
    deps = [
        ":run",
        "//pipeline:schedule",
    ],
)

suite(
    name = "recipes",
    srcs = ["recipes_test.cc"],
    sim_tags = ["long_runs"],
    deps = [
        ":run",
        "//fsdp",
    ],
)

suite(
    name = "reproducible",
    srcs = ["reproducible_test.cc"],
    sim_tags = ["long_runs"],
    deps = [":run"],
)

suite(
    name = "resume",
    srcs = ["resume_test.cc"],
    sim_tags = ["long_runs"],
    tags = ["concurrency"],
    deps = [
        ":run",
        "//fsdp/checkpoint",
    ],
)

sh_test(
    name = "kill_test",
    size = "small",
    srcs = ["kill_test.sh"],
    args = ["$(rootpath //tools/train)"],
    data = [
        ":fixtures",
        "//tools/train",
    ],
)

suite(
    name = "plan",
    srcs = ["plan_test.cc"],
    deps = [":run"],
)

sh_test(
    name = "binary_test",
    size = "small",
    srcs = ["binary_test.sh"],
    args = [
        "$(rootpath //tools/train)",
        "$(rootpath //examples:percentile_recipe)",
    ],
    data = [
        "//examples:percentile_recipe",
        "//tools/train",
    ],
)
