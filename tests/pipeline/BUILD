load("//config:rules.bzl", "shard8_library")
load("//tests:suite.bzl", "suite", "suites")

shard8_library(
    name = "random_schedule",
    testonly = True,
    srcs = ["random_schedule.cc"],
    hdrs = ["random_schedule.h"],
    kind = "tests",
    visibility = ["//tests:__subpackages__"],
    deps = ["//pipeline:schedule"],
)

shard8_library(
    name = "failure_of",
    testonly = True,
    hdrs = ["failure_of.h"],
    kind = "tests",
    deps = ["//third_party:absl"],
)

filegroup(
    name = "deferred_receives",
    srcs = ["deferred_receives.csv"],
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
)

suites(
    name = "pipeline",
    data = [":deferred_receives"],
    suites = [
        suite(
            name = "runner",
            srcs = [
                "runner_test.cc",
                "tensors_test.cc",
            ],
            back_ends = [
                "cpu",
                "mpi",
                "sim",
                "shared_sim",
            ],
            tags = ["concurrency"],
        ),
        suite(
            name = "schedule",
            srcs = [
                "csv_test.cc",
                "generators_test.cc",
                "schedule_test.cc",
            ],
            back_ends = ["cpu"],
        ),
    ],
    deps = [
        ":failure_of",
        ":random_schedule",
        "//pipeline",
        "//pipeline:schedule",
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
