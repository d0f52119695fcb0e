workspace(name = "shard8")

load("//third_party:repositories.bzl", "shard8_repositories")

shard8_repositories()

# Bazel downloads these rule sets unless a workspace declares them. All that we use of them is
# built into Bazel 7, so stand-ins keep the build offline.
local_repository(
    name = "rules_cc",
    path = "third_party/offline/rules_cc",
)

local_repository(
    name = "bazel_skylib",
    path = "third_party/offline/bazel_skylib",
)

local_repository(
    name = "rules_python",
    path = "third_party/offline/rules_python",
)

local_repository(
    name = "rules_license",
    path = "third_party/offline/rules_license",
)
