[sh_test(
    name = name,
    size = "small",
    srcs = ["run_test.sh"],
    args = [
        "$(rootpath @shard8_compare//:prefix)",
        "$(rootpath %s.py)" % name,
    ],
    data = [
        name + ".py",
        "@shard8_compare//:prefix",
    ] + data,
    tags = ["no_asan"],
) for name, data in {
    "driver_test": ["//tools/bench:package"],
    "smoke_test": [
        "//tools/bench",
        "//tools/bench:micro",
    ],
}.items()]
