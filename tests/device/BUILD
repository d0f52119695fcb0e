load("//tests:suite.bzl", "suite")

suite(
    name = "device",
    srcs = [
        "device_test.cc",
        "matmul_test.cc",
    ],
    deps = ["//device"],
)

suite(
    name = "cpu",
    srcs = ["cpu_test.cc"],
    back_ends = ["cpu"],
    tags = ["concurrency"],
    deps = [
        "//device/cpu",
        "//device/cpu:kernel_support",
    ],
)
