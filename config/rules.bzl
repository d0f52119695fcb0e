"""The C++ rules of shard8's own BUILD files. They differ from those of rules_cc in three ways.

1. They add the flags that our code needs, since our .bazelrc does not apply in other workspaces.
2. A target's .cc files are compiled as one (a "unity build"), so their private names must differ.
   Most of a small file's compile time goes to the templates of Abseil, JSON and the standard
   library, which are then instantiated once for the target.
3. Under //config:precompile_headers, which only our .bazelrc sets, common headers are precompiled.

Each also takes a `kind`, which is a key of KINDS, and `join`. Targets with Highway kernels set that
to False, since Highway includes each such file again for every instruction set.
A library is public if public.bzl lists it.
"""

load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_binary", "cc_common", "cc_library", "cc_test")
load(":public.bzl", "PUBLIC")

visibility(["//..."])

_COPTS = [
    "-std=c++20",
    # A fused multiply-add rounds differently, so kernels ask for one by name or do not get it.
    "-ffp-contract=off",
    # Options are filled with designated initialisers, which leave most fields at their defaults.
    "-Wno-missing-field-initializers",
]

# The flags of each kind of code.
KINDS = {
    # Inner loops, which are optimised even under the sanitizers.
    "kernels": _COPTS + select({Label(":sanitized"): ["-O1"], "//conditions:default": []}),
    "library": _COPTS,
    # Tests spend more time compiling than running.
    "tests": _COPTS + ["-O0", "-U_FORTIFY_SOURCE"],
}

# Returns a new file that includes these sources.
def write_joined(ctx, name, sources):
    joined = ctx.actions.declare_file(name)
    paths = [source.owner.package + "/" + source.owner.name for source in sources]
    ctx.actions.write(joined, "".join(['#include "%s"\n' % path for path in paths]))
    return joined

def _joined_impl(ctx):
    joined = write_joined(ctx, ctx.label.name + ".cc", ctx.files.srcs)
    context = cc_common.create_compilation_context(headers = depset(ctx.files.srcs))
    return [DefaultInfo(files = depset([joined])), CcInfo(compilation_context = context)]

_joined = rule(
    doc = "In `srcs`, a file that includes these sources. In `deps`, the right to include them.",
    implementation = _joined_impl,
    attrs = {"srcs": attr.label_list(allow_files = [".cc"])},
)

def _precompiled(kind, values):
    """Selects `values(name)`, for the header in //third_party/precompiled that suits this kind."""
    return select({
        Label(":with_precompiled_headers"): values("tests" if kind == "tests" else "kernels"),
        Label(":with_precompiled_headers_and_sanitizers"): values("kernels" if kind == "kernels" else "sanitized"),
        "//conditions:default": [],
    })

def _declare(rule, private_deps, name, srcs = [], kind = "library", join = True, copts = [], **attributes):
    sources = [src for src in srcs if src.endswith(".cc")]
    deps = attributes.pop(private_deps, [])
    if join and len(sources) > 1:
        _joined(name = name + "_joined", srcs = sources, visibility = ["//visibility:private"])
        srcs = [name + "_joined"] + [src for src in srcs if src not in sources]
        deps = deps + [name + "_joined"]
    copts = KINDS[kind] + copts
    if sources:
        header = "$(BINDIR)/third_party/precompiled/%s.h"
        copts = _precompiled(kind, lambda name: ["-include", header % name, "-Winvalid-pch"]) + copts
        deps = deps + _precompiled(kind, lambda name: [Label("//third_party/precompiled:" + name)])
    attributes[private_deps] = deps
    rule(name = name, srcs = srcs, copts = copts, **attributes)

def shard8_binary(**attributes):
    _declare(cc_binary, "deps", **attributes)

def shard8_library(**attributes):
    if native.package_relative_label(":" + attributes["name"]) in PUBLIC:
        attributes["visibility"] = ["//visibility:public"]
    _declare(cc_library, "implementation_deps", **attributes)

def shard8_test(**attributes):
    _declare(cc_test, "deps", **attributes)

def sources_as_text(name):
    """A package's sources, as part of the text that the training binary trains on by default."""
    native.filegroup(name = name, srcs = native.glob(["*.cc", "*.h"]), visibility = [Label("//tools/train:__pkg__")])
