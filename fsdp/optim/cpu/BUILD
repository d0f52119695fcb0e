load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "cpu",
    srcs = ["kernels.cc"],
    implementation_deps = [
        "//device/cpu:kernel_support",
        "//fp8/cpu:rounding",
        "//fsdp:optimizer_kernels",
    ],
    kind = "kernels",
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    visibility = ["//fsdp:__pkg__"],
    alwayslink = True,
)
