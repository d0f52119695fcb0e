load("//config:defs.bzl", "NEEDS_CUDNN")
load("//config:rules.bzl", "shard8_library")

package(default_visibility = [
    "//models:__pkg__",
    "//tests:__subpackages__",
])

shard8_library(
    name = "plan",
    hdrs = ["plan.h"],
    deps = [
        "//device",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "cudnn",
    srcs = ["graph.cc"],
    implementation_deps = [
        ":plan",
        "//device/cuda:kernel_support",
        "//third_party:cudnn",
    ],
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    target_compatible_with = NEEDS_CUDNN,
    alwayslink = True,
)
