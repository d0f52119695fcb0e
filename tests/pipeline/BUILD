load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tests:suite.bzl", "TEST_COPTS", "suite")

cc_library(
    name = "random_schedule",
    testonly = True,
    srcs = ["random_schedule.cc"],
    hdrs = ["random_schedule.h"],
    copts = TEST_COPTS,
    visibility = ["//tests:__subpackages__"],
    deps = ["//pipeline:schedule"],
)

filegroup(
    name = "deferred_receives",
    srcs = ["deferred_receives.csv"],
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
)

suite(
    name = "runner",
    srcs = ["runner_test.cc"],
    back_ends = [
        "cpu",
        "mpi",
        "sim",
        "shared_sim",
    ],
    data = [":deferred_receives"],
    tags = ["concurrency"],
    deps = [
        ":random_schedule",
        "//pipeline",
    ],
)

cc_test(
    name = "schedule_test",
    size = "small",
    srcs = [
        "csv_test.cc",
        "generators_test.cc",
        "schedule_test.cc",
    ],
    copts = TEST_COPTS,
    data = [":deferred_receives"],
    deps = [
        ":random_schedule",
        "//pipeline:schedule",
        "//tests/support",
        "//third_party:absl",
        "//third_party:catch2",
        "//tools/schedule:report",
    ],
)

sh_test(
    name = "tool_test",
    size = "small",
    srcs = ["tool_test.sh"],
    args = ["$(rootpath //tools/schedule)"],
    data = ["//tools/schedule"],
)
