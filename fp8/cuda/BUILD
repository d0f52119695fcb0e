load("//config:rules.bzl", "shard8_library")
load("//third_party:cuda.bzl", "cuda_kernels")

shard8_library(
    name = "tile_writer",
    hdrs = [
        "encoder.h",
        "tally.h",
        "tile_bytes.h",
        "tile_writer.h",
    ],
    deps = [
        "//fp8:kernels",
        "//third_party:cuda_headers",
    ],
)

cuda_kernels(
    name = "cuda",
    srcs = [
        "blocks.cu",
        "blocks.h",
        "caster.h",
        "fp4.cu",
        "kernels.cu",
    ],
    visibility = ["//fp8:__pkg__"],
    deps = [
        ":tile_writer",
        "//fp8:kernels",
    ],
)
