sh_test(
    name = "tokenize_test",
    size = "small",
    srcs = ["run_test.sh"],
    args = [
        "$(rootpath @shard8_tokenize//:prefix)",
        "$(rootpath //tools/tokenize)",
        "$(rootpath //tools/train)",
    ],
    data = glob(["*.py"]) + [
        "//tools/tokenize",
        "//tools/train",
        "@shard8_tokenize//:prefix",
    ],
)
