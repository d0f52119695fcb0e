load("//config:defs.bzl", "NEEDS_CUDA", "if_cuda")
load("//config:rules.bzl", "shard8_library")
load("//tests:suite.bzl", "suite", "suites")
load("//third_party:cuda.bzl", "cuda_kernels")

shard8_library(
    name = "bare_product",
    testonly = True,
    srcs = ["bare_product.cc"],
    hdrs = ["bare_product.h"],
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
    deps = [
        "//device/cuda:unlinked",
        "//tests/support:expect",
    ],
)

shard8_library(
    name = "contracts",
    testonly = True,
    srcs = ["contracts.cc"],
    hdrs = ["contracts.h"],
    kind = "tests",
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":bare_product",
        "//tests/support",
        "//third_party:catch2",
    ],
)

shard8_library(
    name = "on_gpus",
    testonly = True,
    hdrs = ["on_gpus.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//tests/support:expect",
        "//third_party:catch2",
        "//third_party:cuda_headers",
    ],
)

cuda_kernels(
    name = "own_kernels",
    srcs = [
        "own_kernels.cu",
        "own_kernels.h",
    ],
    deps = [],
)

suites(
    name = "cuda",
    sim_deps = ["//tools/train:cuda_ranks"],
    suites = [
        suite(
            name = "cuda",
            srcs = [
                "against_cpu_test.cc",
                "contracts_test.cc",
                "fusion_test.cc",
                "own_kernels.h",
                "own_model_test.cc",
            ],
            back_ends = ["sim"],
        ),
        suite(
            name = "training",
            srcs = ["training_test.cc"],
            back_ends = ["sim"],
            sim_tags = ["no_asan"],
        ),
    ],
    deps = [
        ":contracts",
        ":on_gpus",
        "//comm/nccl:unlinked",
        "//device/cpu",
        "//device/cuda:unlinked",
        "//examples:fused_cast_header",
        "//fsdp",
        "//models:llama",
        "//tests/fp8:probes",
        "//tests/train:run",
    ] + if_cuda([
        ":own_kernels",
        "//examples:fused_cast",
    ]),
)

sh_test(
    name = "machine_code_test",
    size = "small",
    srcs = ["//tests/support:run_python.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath machine_code_test.py)",
    ],
    data = [
        "machine_code_test.py",
        "//tools/train",
        "@shard8_build//:prefix",
        "@shard8_compare//:prefix",
        "@shard8_machine_code//:prefix",
    ],
    env = {
        "BINARY": "$(rootpath //tools/train)",
        "BUILD_TOOLS": "$(rootpath @shard8_build//:prefix)",
        "TOOLS": "$(rootpath @shard8_machine_code//:prefix)",
    },
    tags = ["cuda"],
    target_compatible_with = NEEDS_CUDA,
)
