sh_test(
    name = "tokenize_test",
    size = "small",
    srcs = ["run_test.sh"],
    args = [
        "$(rootpath @shard8_tokenize//:prefix)",
        "$(rootpath //tools/tokenize)",
        "$(rootpath //tools/train)",
        "$(rootpath tokenize_test.py)",
    ],
    data = [
        "tokenize_test.py",
        "//tools/tokenize",
        "//tools/train",
        "@shard8_tokenize//:prefix",
    ],
)
