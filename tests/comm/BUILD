load("//tests:suite.bzl", "suite", "suites")

suites(
    name = "comm",
    suites = [
        suite(
            name = "conformance",
            srcs = [
                "all_to_all_v_test.cc",
                "conformance_test.cc",
                "records_test.cc",
            ],
            back_ends = [
                "cpu",
                "mpi",
                "mpi_in_pieces",
                "sim",
                "shared_sim",
            ],
            tags = ["concurrency"],
        ),
        suite(
            name = "threads",
            srcs = ["threads_test.cc"],
            back_ends = [
                "cpu",
                "shared_sim",
            ],
            tags = ["concurrency"],
        ),
    ],
    deps = [
        "//comm",
        "//comm/threads",
        "//device:split_mix",
    ],
)
