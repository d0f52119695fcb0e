load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "cpu",
    srcs = ["kernels.cc"],
    implementation_deps = [
        "//comm:kernels",
        "//device/cpu:kernel_support",
    ],
    kind = "kernels",
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    visibility = ["//comm:__subpackages__"],
    alwayslink = True,
)
