load("//config:rules.bzl", "shard8_binary")

package(default_testonly = True)

shard8_binary(
    name = "gpu_benchmarks",
    srcs = ["simulated_benchmarks.cc"],
    kind = "tests",
    deps = [
        "//tests/cuda_sim:gpu",
        "//tools/gpu_check:command_line",
    ],
)

shard8_binary(
    name = "train",
    srcs = ["//tools/train:main.cc"],
    deps = [
        "//tests/cuda_sim:gpu",
        "//tools/train:command_line",
        "//tools/train:cuda_ranks",
    ],
)

sh_test(
    name = "run_test",
    size = "small",
    srcs = ["//tests/support:run_python.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath run_test.py)",
    ],
    data = [
        "run_test.py",
        ":gpu_benchmarks",
        ":train",
        "//tests/cuda:cuda_on_sim",
        "//tests/train:fixtures",
        "//tools/gpu_check:scripts",
        "@shard8_compare//:prefix",
    ],
    tags = ["no_asan"],
)
