load("//tests:suite.bzl", "suite", "suites")

# Finite differences take most of its time, so it is optimised.
suites(
    name = "kernels",
    kind = "kernels",
    suites = [
        suite(
            name = "kernels",
            srcs = ["kernels_test.cc"],
        ),
    ],
    deps = [
        "//models:kernels",
        "//models:llama",
    ],
)

suites(
    name = "models",
    suites = [
        suite(
            name = "loading",
            srcs = ["loading_test.cc"],
            back_ends = ["cpu"],
        ),
        suite(
            name = "folders",
            srcs = ["folders_test.cc"],
        ),
        suite(
            name = "serving",
            srcs = [
                "fp8_loading_test.cc",
                "narrow_export_test.cc",
            ],
        ),
    ],
    deps = [
        "//fsdp",
        "//io:safetensors",
        "//models:llama",
        "//models/hugging_face",
        "//third_party:json",
    ],
)
