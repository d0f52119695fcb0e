# What was written against the latest release must keep working. examples/ here is a copy of that
# release's, which nobody may edit. Its consumer/ is built by the tests in //tests/package.

load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//config:defs.bzl", "NEEDS_LIBTORCH")
load("//config:rules.bzl", "shard8_binary", "shard8_library")
load("//third_party:libtorch.bzl", "libtorch_binary")

package(default_testonly = True)

shard8_library(
    name = "mlp",
    srcs = ["examples/mlp.cc"],
    hdrs = ["examples/mlp.h"],
    includes = ["."],
    kind = "tests",
    deps = [
        "//comm",
        "//comm/threads:run_on_cpus",
        "//device",
        "//fsdp",
    ],
)

EXAMPLES = {
    "custom_model": [
        "//comm/threads:run_on_cpus",
        "//fsdp",
    ],
    "pipeline_stages": [
        ":mlp",
        "//fsdp",
        "//pipeline",
    ],
    "reduction_hook": [
        ":mlp",
        "//fsdp",
    ],
    "resumable_sgd": [
        ":mlp",
        "//fsdp",
        "//fsdp/checkpoint",
    ],
    "scheduler": [
        ":mlp",
        "//fsdp",
    ],
}

[shard8_binary(
    name = name,
    srcs = ["examples/%s.cc" % name],
    kind = "tests",
    deps = deps,
) for name, deps in EXAMPLES.items()]

# The release declared them all like this, with the flags from .bazelrc.
cc_binary(
    name = "percentile_recipe",
    srcs = ["examples/percentile_recipe.cc"],
    deps = [
        "//fp8",
        "//tools/train:command_line",
        "//tools/train:mpi",
    ],
)

sh_test(
    name = "examples_test",
    size = "small",
    srcs = ["//tests/examples:examples_test.sh"],
    args = [package_name()],
    data = EXAMPLES.keys() + [
        ":percentile_recipe",
        "//tests/examples:learns.awk",
    ],
    tags = ["no_asan"],
)

libtorch_binary(
    name = "libtorch",
    srcs = ["examples/libtorch/main.cc"],
    kind = "tests",
    deps = [
        "//comm",
        "//comm/threads:run_on_cpus",
        "//fsdp/libtorch",
    ],
)

sh_test(
    name = "libtorch_test",
    size = "small",
    srcs = ["//tests/fsdp/libtorch:example_test.sh"],
    args = ["$(rootpath :libtorch)"],
    data = [":libtorch"],
    target_compatible_with = NEEDS_LIBTORCH,
)

sh_test(
    name = "flags_test",
    size = "small",
    srcs = ["//tests/support:run_python.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath flags_test.py)",
    ],
    data = [
        "flags_test.py",
        "//tests/train:fixtures",
        "//tools/train",
        "@shard8_compare//:prefix",
    ],
    tags = ["no_asan"],
)
