load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//config:defs.bzl", "NEEDS_CUDNN")
load("//config:rules.bzl", "shard8_test")

cc_binary(
    name = "libcuda.so.1",
    testonly = True,
    srcs = ["driver.cc"],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
    target_compatible_with = NEEDS_CUDNN,
)

shard8_test(
    name = "plans_test",
    size = "small",
    srcs = ["plans_test.cc"],
    data = [
        "h100.json",
        ":libcuda.so.1",
    ],
    kind = "tests",
    linkopts = ["-ldl"],
    tags = ["cuda"],
    deps = [
        "//models:llama",
        "//tests/support",
        "//tests/support:cpu_back_end",
        "//third_party:catch2",
    ],
)
