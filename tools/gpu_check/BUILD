load("//config:rules.bzl", "shard8_binary", "shard8_library")

package(default_testonly = True)

shard8_library(
    name = "benchmarks",
    srcs = [
        "benchmarks.cc",
        "linear_layer.cc",
        "model_kernels.cc",
        "timing.h",
    ],
    hdrs = ["benchmarks.h"],
    visibility = ["//tests/cuda_sim:__pkg__"],
    deps = [
        "//comm/threads",
        "//device:split_mix",
        "//device/cuda:unlinked",
        "//fp8",
        "//models:llama",
        "//tests/cuda:bare_product",
        "//tests/support:expect",
        "//third_party:absl",
        "//third_party:json",
        "//tools/train:step",
    ],
)

shard8_library(
    name = "command_line",
    srcs = ["command_line.cc"],
    hdrs = ["command_line.h"],
    visibility = ["//tests/gpu_check:__pkg__"],
    deps = [
        ":benchmarks",
        "//device/cuda:unlinked",
        "//tests/support:expect",
        "//third_party:absl",
        "//third_party:cuda_headers",
        "//third_party:nccl_headers",
    ],
)

shard8_binary(
    name = "gpu_benchmarks",
    srcs = ["main.cc"],
    deps = [
        ":command_line",
        "//comm/nccl",
    ],
)

shard8_binary(
    name = "gpu_tests",
    deps = [
        "//comm/nccl",
        "//tests/comm:comm_suites",
        "//tests/cuda:cuda_suites",
        "//tests/device:device_suites",
        "//tests/examples:examples_suites",
        "//tests/fp8:fp8_suites",
        "//tests/fp8:vendor_suites",
        "//tests/fsdp:fsdp_suites",
        "//tests/fsdp/checkpoint:checkpoint_suites",
        "//tests/fsdp/mesh:mesh_suites",
        "//tests/models:kernels_suites",
        "//tests/models:models_suites",
        "//tests/pipeline:pipeline_suites",
        "//tests/support:cuda_back_end",
        "//tests/train:train_suites",
    ],
)

# Without MPI, which would add a third to the archive.
shard8_binary(
    name = "train",
    srcs = ["//tools/train:main.cc"],
    deps = ["//tools/train:command_line"],
)

filegroup(
    name = "scripts",
    srcs = glob(["*.py"]) + ["run.sh"],
    visibility = ["//tests/gpu_check:__pkg__"],
)

BINARIES = [
    ":gpu_benchmarks",
    ":gpu_tests",
    ":train",
]

genrule(
    name = "archive",
    srcs = BINARIES + [
        "pack.sh",
        ":scripts",
        "//tests/fp8:fixtures",
        "//tests/pipeline:deferred_receives",
        "//tests/fsdp/checkpoint:fixtures",
        "//tests/train:fixtures",
        "//tools/dist:libraries.sh",
    ],
    outs = ["gpu_check.tar.gz"],
    cmd = "$(location pack.sh) $@ " +
          " ".join(["$(location %s)" % binary for binary in BINARIES]),
    visibility = ["//tools:__pkg__"],
)

sh_test(
    name = "archive_test",
    size = "small",
    srcs = ["archive_test.sh"],
    args = [
        "$(rootpath :archive)",
        "$(rootpath @shard8_compare//:prefix)",
    ],
    data = [
        ":archive",
        "@shard8_compare//:prefix",
    ],
    tags = ["cuda"],
)
