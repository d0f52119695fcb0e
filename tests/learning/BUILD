sh_test(
    name = "check_learning_test",
    size = "small",
    srcs = ["//tests/support:run_python.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath check_learning_test.py)",
    ],
    data = [
        "check_learning.py",
        "check_learning_test.py",
        "@shard8_compare//:prefix",
    ],
    tags = ["no_asan"],
)
