load("//config:rules.bzl", "shard8_binary")

package(default_testonly = True)

shard8_binary(
    name = "mpi_job",
    srcs = ["mpi_job.cc"],
    kind = "tests",
    deps = [
        "//comm/mpi",
        "//device/cpu",
        "//fsdp",
        "//tests/support:expect",
        "//third_party:absl",
        "//tools/train:launch",
        "//tools/train:mpi",
    ],
)

[sh_test(
    name = name,
    size = "small",
    srcs = ["//tests/support:run_python.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath %s.py)" % name,
    ],
    data = [
        name + ".py",
        "jobs.py",
        ":mpi_job",
        "//tests/support:mpirun.sh",
        "//tests/train:fixtures",
        "//tools/bench:collectives",
        "//tools/train",
        "@shard8_build//:prefix",
        "@shard8_compare//:prefix",
    ],
    # Their deadlines assume that they have the machine's cores.
    tags = [
        "exclusive",
        "no_asan",
    ] + tags,
) for name, tags in {
    # Only root can make network namespaces, and not in Bazel's sandbox.
    "hosts_test": [
        "local",
        "manual",
    ],
    "mpirun_test": [],
    "resume_test": [],
    # Also for root only, and for a machine with Slurm's packages.
    "slurm_test": [
        "local",
        "manual",
    ],
}.items()]
