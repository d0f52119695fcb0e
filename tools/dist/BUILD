load("//config:defs.bzl", "if_cuda")
load("//config:public.bzl", "CUDA_LIBRARIES", "LIBRARIES", "MPI_LIBRARIES")
load(":rules.bzl", "public_headers", "shared_library")

exports_files(
    ["libraries.sh"],
    visibility = ["//tools/gpu_check:__pkg__"],
)

# All is manual, since packing installs an environment that `//...` has no need of.

shared_library(
    name = "shard8",
    libraries = LIBRARIES + if_cuda(CUDA_LIBRARIES),
    tags = ["manual"],
)

# Apart, so that a program with another MPI, or none, does not load this one.
shared_library(
    name = "shard8_mpi",
    base = ":shard8",
    libraries = MPI_LIBRARIES,
    tags = ["manual"],
)

public_headers(
    name = "headers",
    libraries = LIBRARIES + MPI_LIBRARIES + if_cuda(CUDA_LIBRARIES),
    tags = ["manual"],
)

BINARIES = [
    ":shard8",
    ":shard8_mpi",
    "//tools/plan",
    "//tools/schedule",
    "//tools/train",
    "//tools/train:train_mpi",
]

genrule(
    name = "dist",
    srcs = BINARIES + [
        "libraries.sh",
        "pack.sh",
        "shard8-config.cmake",
        ":headers",
        "//:manual",
        "//tools:env",
        "//tools:environments/compare.yml",
        "//tools:environments/tokenize.yml",
        "//tools:environments/transformers.yml",
        "//tools/compare:files",
        "//tools/tokenize:files",
        "@shard8_build//:prefix",
        "@shard8_dist//:prefix",
    ],
    outs = ["shard8.tar.gz"],
    cmd = """headers='$(locations :headers)' docs='$(locations //:manual)' \\
        $(location pack.sh) $@ $(location @shard8_build//:prefix) $(location @shard8_dist//:prefix) \\
        """ + " ".join(["$(location %s)" % binary for binary in BINARIES]),
    tags = ["manual"],
    visibility = ["//:__pkg__"],
)
