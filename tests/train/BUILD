load("//config:rules.bzl", "shard8_library")
load("//tests:suite.bzl", "suite", "suites")

shard8_library(
    name = "run",
    testonly = True,
    srcs = ["run.cc"],
    hdrs = ["run.h"],
    data = [":fixtures"],
    kind = "tests",
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//fsdp/checkpoint",
        "//tests/support",
        "//third_party:absl",
        "//third_party:json",
        "//tools/train:back_ends",
        "//tools/train:loop",
    ],
)

filegroup(
    name = "fixtures",
    srcs = glob(["parity/**"]),
    visibility = [
        "//tests:__subpackages__",
        "//tools/gpu_check:__pkg__",
    ],
)

suites(
    name = "train",
    sim_deps = ["//tools/train:cuda_ranks"],
    suites = [
        suite(
            name = "parity",
            srcs = ["parity_test.cc"],
            sim_tags = ["no_asan"],
            tags = ["concurrency"],
        ),
        suite(
            name = "families",
            srcs = ["families_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "chat",
            srcs = ["chat_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "lora",
            srcs = ["lora_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "evaluation",
            srcs = ["evaluation_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "trainer",
            srcs = [
                "fp8_config_test.cc",
                "inputs_test.cc",
                "launcher_test.cc",
                "trainer_test.cc",
            ],
            back_ends = ["cpu"],
        ),
        suite(
            name = "failures",
            srcs = ["failures_test.cc"],
            back_ends = ["cpu"],
            tags = ["concurrency"],
        ),
        suite(
            name = "trace",
            srcs = ["trace_test.cc"],
            back_ends = [
                "cpu",
                "sim",
                "shared_sim",
            ],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "pipeline",
            srcs = ["pipeline_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "recipes",
            srcs = ["recipe_runs_test.cc"],
            back_ends = [
                "cpu",
                "sim",
                "exact_sim",
            ],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "reproducible",
            srcs = ["reproducible_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "phases",
            srcs = ["phases_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "head",
            srcs = ["head_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "resume",
            srcs = ["resume_test.cc"],
            sim_tags = ["no_asan"],
            tags = ["concurrency"],
        ),
        suite(
            name = "divergence",
            srcs = ["divergence_test.cc"],
            sim_tags = ["no_asan"],
        ),
        suite(
            name = "starvation",
            srcs = ["starvation_test.cc"],
            back_ends = ["cpu"],
            tags = ["no_asan"],
        ),
        suite(
            name = "plan",
            srcs = ["plan_test.cc"],
            back_ends = [
                "cpu",
                "mpi",
                "sim",
            ],
        ),
    ],
    deps = [
        ":run",
        "//fsdp",
        "//fsdp/checkpoint",
        "//pipeline:schedule",
    ],
)

sh_test(
    name = "kill_test",
    size = "small",
    srcs = ["kill_test.sh"],
    args = ["$(rootpath //tools/train)"] + select({
        "//config:sanitized": ["20"],
        "//conditions:default": ["50"],
    }),
    data = [
        ":fixtures",
        "//tools/train",
    ],
)

sh_test(
    name = "runs_test",
    size = "small",
    srcs = ["//tests/support:run_python.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath runs_test.py)",
    ],
    data = [
        "runs_test.py",
        ":fixtures",
        "//tools/compare",
        "//tools/plan",
        "//tools/train",
        "@shard8_compare//:prefix",
    ],
)

sh_test(
    name = "binary_test",
    size = "small",
    srcs = ["binary_test.sh"],
    args = ["$(rootpath //tools/train)"],
    data = [
        "//tools/train",
    ],
    tags = ["cuda"],
)

sh_test(
    name = "verdict_test",
    size = "small",
    srcs = ["//tests/support:run_python.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath verdict_test.py)",
    ],
    data = [
        "verdict_test.py",
        "//examples:7b.json",
        "//tools/plan",
        "@shard8_compare//:prefix",
    ],
    tags = ["no_asan"],
)
