load("//tests:suite.bzl", "suite", "suites")

filegroup(
    name = "fixtures",
    srcs = glob(["format_1/**"]),
    visibility = ["//tools/gpu_check:__pkg__"],
)

suites(
    name = "checkpoint",
    data = [":fixtures"],
    suites = [
        suite(
            name = "checkpoint",
            srcs = [
                "checkpoint_test.cc",
                "conversion_test.cc",
                "failures_test.cc",
                "marked_model.cc",
                "marked_model.h",
                "soundness_test.cc",
            ],
            tags = ["concurrency"],
        ),
        suite(
            name = "format",
            srcs = ["format_test.cc"],
            back_ends = ["cpu"],
        ),
    ],
    deps = [
        "//fsdp",
        "//fsdp/checkpoint",
        "//fsdp/checkpoint:format",
        "//io:files",
        "//io:safetensors",
        "//tests/fsdp:toy",
    ],
)
