load("//third_party:cuda.bzl", "cuda_kernels")

cuda_kernels(
    name = "cuda",
    srcs = glob([
        "*.cu",
        "*.h",
    ]),
    visibility = ["//models:__pkg__"],
    deps = [
        "//fp8/cuda:tile_writer",
        "//models:kernels",
    ],
)
