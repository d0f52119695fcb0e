sh_binary(
    name = "tokenize",
    srcs = ["tokenize.sh"],
    data = [
        "text_to_shards.py",
        "//tools:env",
        "//tools:environments/tokenize.yml",
    ],
    visibility = ["//visibility:public"],
)
