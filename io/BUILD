# Files and formats that several layers read and write. None of it is public.

load("//config:rules.bzl", "shard8_library")

package(default_visibility = ["//:__subpackages__"])

shard8_library(
    name = "safetensors",
    srcs = ["safetensors.cc"],
    hdrs = ["safetensors.h"],
    deps = [
        ":files",
        ":json",
        "//device",
        "//third_party:absl",
        "//third_party:json",
    ],
)

shard8_library(
    name = "json",
    srcs = ["json.cc"],
    hdrs = ["json.h"],
    deps = [
        ":files",
        "//third_party:absl",
        "//third_party:json",
    ],
)

shard8_library(
    name = "consensus",
    srcs = ["consensus.cc"],
    hdrs = ["consensus.h"],
    deps = [
        "//comm",
        "//device",
        "//device:within",
        "//third_party:absl",
    ],
)

shard8_library(
    name = "files",
    srcs = [
        "input_file.cc",
        "output_file.cc",
    ],
    hdrs = [
        "input_file.h",
        "output_file.h",
    ],
    deps = ["//third_party:absl"],
)
