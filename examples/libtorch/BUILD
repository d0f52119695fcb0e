load("//third_party:libtorch.bzl", "libtorch_binary")

libtorch_binary(
    name = "libtorch",
    srcs = ["main.cc"],
    kind = "tests",  # Its work is done in the libraries, so optimising it only costs build time.
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//comm",
        "//comm/threads:run_on_cpus",
        "//fsdp/libtorch",
    ],
)

filegroup(
    name = "text",
    srcs = glob(["*"]),
    visibility = ["//examples:__pkg__"],
)
