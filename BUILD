filegroup(
    name = "text",
    srcs = glob([
        "*.md",
        "docs/*.md",
    ]),
    visibility = ["//tools/train:__pkg__"],
)
