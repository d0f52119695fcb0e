# browser_test.py needs an environment of its own, and browser_test.sh runs it.
[sh_test(
    name = test.removesuffix(".py"),
    size = "small",
    srcs = ["run_test.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath //tools/compare)",
        "$(rootpath %s)" % test,
    ],
    data = [
        test,
        "harness.py",
        "//tools/compare",
        "@shard8_compare//:prefix",
    ],
    tags = ["no_asan"],  # It is all Python.
) for test in glob(
    ["*_test.py"],
    exclude = ["browser_test.py"],
)]
