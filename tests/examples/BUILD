load("//tests:suite.bzl", "suite", "suites")

EXAMPLES = [
    "//examples:custom_model",
    "//examples:experts",
    "//examples:muon",
    "//examples:percentile_recipe",
    "//examples:pipeline_stages",
    "//examples:reduction_hook",
    "//examples:resumable_sgd",
    "//examples:scheduler",
    "//examples:tensor_parallel",
]

sh_test(
    name = "examples_test",
    size = "small",
    srcs = ["examples_test.sh"],
    args = ["examples"],
    data = EXAMPLES + ["learns.awk"],
)

suites(
    name = "examples",
    suites = [
        suite(
            name = "fp8_layer",
            srcs = ["fp8_layer_test.cc"],
        ),
    ],
    deps = ["//examples:fp8_layer"],
)

exports_files(
    [
        "examples_test.sh",
        "learns.awk",
    ],
    visibility = ["//tests:__subpackages__"],
)
