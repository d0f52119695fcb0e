alias(
    name = "dist",
    actual = "//tools/dist",
    tags = ["manual"],
)

filegroup(
    name = "text",
    srcs = glob([
        "*.md",
        "docs/*.md",
    ]),
    visibility = ["//tools/train:__pkg__"],
)

filegroup(
    name = "manual",
    srcs = [
        ":text",
        "//examples:text",
    ] + glob(["docs/*.png"]),
    visibility = ["//tools/dist:__pkg__"],
)
