"""Compiles .cu files for the simulated GPU."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def simulated_kernels(name, sources, units, deps):
    """Declares a library of kernels, from their unchanged sources.

    Args:
      name: Of the library.
      sources: A target with the .cu files and their headers.
      units: The paths of those .cu files.
      deps: What they include.
    """
    wrappers = []
    for unit in units:
        wrappers.append(unit.replace("/", "_") + ".cc")
        native.genrule(
            name = "wrap_" + wrappers[-1],
            outs = [wrappers[-1]],
            cmd = "printf '#include \"%s\"\\n' tests/cuda_sim/device_code.h {} >$@".format(unit),
        )
    cc_library(
        name = name,
        srcs = wrappers,
        copts = [
            "-Wno-unknown-pragmas",
            "-fno-strict-aliasing",
            # A GPU faults on a misaligned access, and x86 would not.
            "-fsanitize=alignment",
            "-fsanitize-trap=alignment",
        ],
        textual_hdrs = [sources],
        deps = deps + [
            ":stand_ins",
            "//device/cuda:kernel_support",
        ],
        alwayslink = True,
    )
