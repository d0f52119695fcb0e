load("//third_party:cuda.bzl", "cuda_kernels")

cuda_kernels(
    name = "cuda",
    srcs = glob([
        "*.cu",
        "*.h",
    ]),
    visibility = ["//fp8:__pkg__"],
    deps = ["//fp8:kernels"],
)
