filegroup(
    name = "files",
    srcs = glob(
        ["*"],
        exclude = ["BUILD"],
    ),
    visibility = ["//tools/dist:__pkg__"],
)

sh_binary(
    name = "tokenize",
    srcs = ["tokenize.sh"],
    data = [
        ":files",
        "//tools:env",
        "//tools:environments/tokenize.yml",
    ],
    visibility = ["//:__subpackages__"],
)
