load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@shard8_conda//:prefix.bzl", "PREFIX")

cc_binary(
    name = "collectives",
    srcs = ["collectives.cc"],
    local_defines = ['SHARD8_MPIRUN=\\"%s/bin/mpirun\\"' % PREFIX],
    visibility = ["//tests/launch:__pkg__"],
    deps = [
        "//comm",
        "//comm/mpi",
        "//comm/threads",
        "//device/cpu",
        "//third_party:absl",
    ],
)
