load("//third_party:cuda.bzl", "cuda_kernels")

cuda_kernels(
    name = "cuda",
    srcs = ["kernels.cu"],
    visibility = ["//comm:__subpackages__"],
    deps = ["//comm:kernels"],
)
