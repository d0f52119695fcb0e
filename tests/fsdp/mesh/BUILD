load("//tests:suite.bzl", "suite", "suites")

suites(
    name = "mesh",
    suites = [
        suite(
            name = "random_meshes",
            srcs = [
                "parallel_stage.cc",
                "parallel_stage.h",
                "random_meshes_test.cc",
                "serial_model.cc",
                "serial_model.h",
            ],
            back_ends = [
                "cpu",
                "mpi",
                "sim",
            ],
            tags = ["concurrency"],
        ),
        suite(
            name = "mesh",
            srcs = [
                "groups_test.cc",
                "parallel_fp8_test.cc",
                "parallel_state_test.cc",
                "scheduling_test.cc",
            ],
        ),
    ],
    deps = [
        "//device:split_mix",
        "//fsdp",
        "//fsdp/checkpoint",
        "//pipeline",
        "//tests/fp8:probes",
        "//tests/fsdp:toy",
    ],
)
