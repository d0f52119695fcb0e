load("//config:defs.bzl", "NEEDS_CUDA")
load("//config:rules.bzl", "shard8_library")

shard8_library(
    name = "nccl",
    hdrs = ["nccl_communicator.h"],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        ":unlinked",
        "//comm/cuda",
        "//device/cuda",
        "//third_party:nccl",
    ],
)

# Without NVIDIA's libraries, so that tests can link stand-ins.
shard8_library(
    name = "unlinked",
    srcs = [
        "device_order.cc",
        "device_order.h",
        "event_pool.cc",
        "event_pool.h",
        "handle.cc",
        "handle.h",
        "local_group.cc",
        "local_group.h",
        "nccl_communicator.cc",
        "nccl_transport.cc",
        "nccl_transport.h",
        "supervisor.cc",
        "supervisor.h",
    ],
    hdrs = ["nccl_communicator.h"],
    visibility = ["//:__subpackages__"],
    deps = [
        "//comm",
        "//comm:kernels",
        "//comm:transport",
        "//device",
        "//device/cuda:attachment",
        "//device/cuda:kernel_support",
        "//device/cuda:unlinked",
        "//third_party:absl",
        "//third_party:cuda_headers",
        "//third_party:nccl_headers",
    ],
)
