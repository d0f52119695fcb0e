load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:suite.bzl", "TEST_COPTS")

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
    visibility = ["//tests:__subpackages__"],
)
