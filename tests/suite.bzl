"""Test suites that are written once and run on every back end."""

load("//config:rules.bzl", "shard8_binary", "shard8_library")

# What each test binary links.
_BINARIES = {
    "cpu": "//tests/support:cpu_back_end",
    "mpi": "//tests/support:mpi_back_end",
    "sim": "//tests/cuda_sim",
}

# The binary that each back end runs, its environment, and the tagged cases that it leaves out.
_BACK_ENDS = {
    "cpu": ("cpu", {}, ""),
    "mpi": ("mpi", {}, ""),
    # The cases that wait out a deadline send too little to be cut into pieces.
    "mpi_in_pieces": ("mpi", {"SHARD8_TEST_MAX_COUNT": "100"}, "~[deadline]"),
    "exact_sim": ("sim", {"SHARD8_SIM_EXACT_SUMS": "1"}, "~[cpu]"),
    "shared_sim": ("sim", {"SHARD8_TEST_SHARE_GPU": "1"}, "~[cpu]"),
    "sim": ("sim", {}, "~[cpu]"),
}

def suite(name, srcs, back_ends = ["cpu", "sim"], tags = [], sim_tags = []):
    """Describes one suite, for `suites`.

    Args:
      name: Its tests are `<name>_test` on the CPU, and `<name>_<back end>_test` elsewhere.
      srcs: Catch2 tests that reach a device only through //tests/support, and their helpers. Only
        the CPU runs those tagged [cpu], which need more ranks or time than GPUs have. The sanitizers
        leave out those tagged [unsanitized], which are slow and reach no code that others do not.
      back_ends: "cpu"; "sim", for simulated GPUs and NCCL; "shared_sim", for ranks on one of those;
        "exact_sim", for ones whose FP8 products sum as exactly as the CPU's;
        "mpi"; "mpi_in_pieces", which takes the paths for counts that an `int` cannot hold.
      tags: For the CPU test. "concurrency" also runs it under ThreadSanitizer.
      sim_tags: For the simulated GPU's. AddressSanitizer leaves out those with "no_asan".

    Returns:
      These as a struct.
    """
    return struct(name = name, srcs = srcs, back_ends = back_ends, tags = tags, sim_tags = sim_tags)

def _declare_test(suite, back_end, program):
    binary, env, left_out = _BACK_ENDS[back_end]
    files = [src.removesuffix(".cc") for src in suite.srcs if src.endswith("_test.cc")]

    def cases(without):
        return ["--filenames-as-tags", ",".join(["[#%s]~[.]%s" % (file, without) for file in files])]

    args = select({
        "//config:sanitized": cases(left_out + "~[unsanitized]"),
        "//conditions:default": cases(left_out),
    })
    under_mpi = binary == "mpi"
    native.sh_test(
        name = suite.name + ("_test" if back_end == "cpu" else "_%s_test" % back_end),
        size = "small",
        srcs = ["//tests/support:mpirun.sh" if under_mpi else program],
        args = ["-np", "4", "$(rootpath %s)" % program, "--order=decl"] + args if under_mpi else args,
        data = [program, "@shard8_build//:prefix"] if under_mpi else [],
        env = env,
        tags = {"cpu": suite.tags, "mpi": [], "sim": suite.sim_tags}[binary],
    )

def suites(name, suites, deps, sim_deps = [], data = [], kind = "tests"):
    """Declares a binary `<name>_on_<back end>` of some suites, and a test for each suite in it.

    The suites that do not need the CPU back end are also the library `<name>_suites`.

    Args:
      name: The stem of those names.
      suites: Results of `suite`.
      deps: What they test.
      sim_deps: What they need besides on the simulated GPU.
      data: Files that they read.
      kind: As in //config:rules.bzl.
    """
    srcs = {}
    libraries = {}
    for suite in suites:
        library = name + ("_cpu_suites" if suite.back_ends == ["cpu"] else "_suites")
        srcs.setdefault(library, []).extend(suite.srcs)
        for back_end in suite.back_ends:
            binary = _BACK_ENDS[back_end][0]
            libraries.setdefault(binary, {})[library] = None
            _declare_test(suite, back_end, "%s_on_%s" % (name, binary))
    for library in srcs:
        shard8_library(
            name = library,
            testonly = True,
            srcs = srcs[library],
            kind = kind,
            data = data,
            visibility = ["//tools/gpu_check:__pkg__"],
            deps = deps + [
                "//tests/support",
                "//third_party:absl",
                "//third_party:catch2",
            ],
            alwayslink = True,
        )
    for binary in libraries:
        shard8_binary(
            name = "%s_on_%s" % (name, binary),
            testonly = True,
            visibility = ["//tests:__subpackages__"],
            deps = libraries[binary].keys() + [_BINARIES[binary]] + (sim_deps if binary == "sim" else []),
        )
