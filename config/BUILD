# What a build can choose, as in `--@shard8//config:enable_cuda`. docs/using.md describes each.

load(":flags.bzl", "bool_flag", "string_list_flag")

package(default_visibility = ["//:__subpackages__"])

BACK_ENDS = {
    "cpu": True,
    "cuda": False,
    "cudnn": False,
    "libtorch": False,
    "onednn": False,
}

[bool_flag(
    name = "enable_" + name,
    build_setting_default = default,
    visibility = ["//visibility:public"],
) for name, default in BACK_ENDS.items()]

[config_setting(
    name = "with_" + name,
    flag_values = {":enable_" + name: "true"},
    visibility = ["//visibility:public"],
) for name in BACK_ENDS]

# Only our .bazelrc sets these two, which rules.bzl reads.
[bool_flag(
    name = name,
    build_setting_default = False,
) for name in [
    "precompile_headers",
    "sanitize",
]]

[config_setting(
    name = name,
    flag_values = {flag: "true" for flag in flags},
) for name, flags in {
    "sanitized": [":sanitize"],
    "with_precompiled_headers": [":precompile_headers"],
    "with_precompiled_headers_and_sanitizers": [
        ":precompile_headers",
        ":sanitize",
    ],
}.items()]

# No platform has these. Bazel's error for a target that is switched off quotes their names.
constraint_setting(name = "switched_off")

[constraint_value(
    name = "enable_%s_is_off" % name,
    constraint_setting = ":switched_off",
) for name in BACK_ENDS]

string_list_flag(
    name = "cuda_archs",
    build_setting_default = [
        "89",
        "90",
    ],
    visibility = ["//visibility:public"],
)

[label_flag(
    name = name,
    build_setting_default = default,
    tags = ["manual"],  # So that `//...` does not install them all.
    visibility = ["//visibility:public"],
) for name, default in {
    "absl": "@shard8_absl//:library",
    "cuda": "@shard8_cuda//:cuda",
    "cudnn": "@shard8_cudnn//:library",
    "highway": "@shard8_highway//:library",
    "json": "@shard8_json//:library",
    "libtorch": "@shard8_libtorch//:library",
    "mpi": "@shard8_mpi//:library",
    "nccl": "@shard8_cuda//:nccl",
    "nvcc": "@shard8_cuda//:nvcc",
    "onednn": "@shard8_onednn//:library",
}.items()]
