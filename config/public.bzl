"""The public C++ libraries. These lists set their visibility, and the contents of the archive."""

visibility(["//..."])

LIBRARIES = [
    "//comm",
    "//comm/threads",
    "//comm/threads:run_on_cpus",
    "//device",
    "//device:trace",
    "//device/cpu",
    "//fp8",
    "//fsdp",
    "//fsdp/checkpoint",
    "//pipeline",
    "//pipeline:schedule",
]

CUDA_LIBRARIES = [
    "//comm/nccl",
    "//device/cuda",
    "//fp8/cuda:tile_writer",
]

MPI_LIBRARIES = ["//comm/mpi"]

# The archive leaves these out.
_SOURCE_ONLY = [
    "//fsdp/libtorch",
    "//tools/train:command_line",
    "//tools/train:mpi",
]

PUBLIC = [Label(name) for name in LIBRARIES + CUDA_LIBRARIES + MPI_LIBRARIES + _SOURCE_ONLY]
