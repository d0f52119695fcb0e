load("//tests:suite.bzl", "suite", "suites")

suites(
    name = "device",
    suites = [
        suite(
            name = "device",
            srcs = [
                "device_test.cc",
                "integers.h",
                "matmul_test.cc",
            ],
        ),
        suite(
            name = "gemm",
            srcs = [
                "gemm_test.cc",
                "integers.h",
            ],
            back_ends = ["cpu"],
            tags = ["concurrency"],
        ),
        suite(
            name = "cpu",
            srcs = ["cpu_test.cc"],
            back_ends = ["cpu"],
            tags = ["concurrency"],
        ),
    ],
    deps = [
        "//device",
        "//device/cpu",
        "//device/cpu:kernel_support",
        "//fsdp",
        "//fsdp:kernels",
    ],
)
