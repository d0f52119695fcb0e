load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "cpu",
    srcs = [
        "attention.cc",
        "attention.h",
        "kernels.cc",
        "small_product-inl.h",
        "softmax-inl.h",
    ],
    implementation_deps = [
        "//device/cpu:instruction_set",
        "//device/cpu:kernel_support",
        "//models:kernels",
    ],
    join = False,
    kind = "kernels",
    linkstatic = True,  # Only weak references reach it, so as a shared library it would be dropped.
    visibility = ["//models:__pkg__"],
    alwayslink = True,
)
