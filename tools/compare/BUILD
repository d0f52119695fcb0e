sh_binary(
    name = "compare",
    srcs = ["compare.sh"],
    data = glob([
        "*.html",
        "*.js",
        "*.py",
    ]) + [
        "//tools:env",
        "//tools:environments/compare.yml",
    ],
    visibility = ["//visibility:public"],
)
