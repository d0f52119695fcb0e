load("//third_party:cuda.bzl", "cuda_kernels")

cuda_kernels(
    name = "cuda",
    srcs = ["kernels.cu"],
    visibility = ["//fsdp:__pkg__"],
    deps = ["//fsdp:optimizer_kernels"],
)
