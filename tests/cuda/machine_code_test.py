"""What nvcc made of the kernels for an H100, read from the training binary."""

import os
import re
import subprocess
import unittest
from pathlib import Path

# Of one multiprocessor.
THREADS = 2048
REGISTERS = 65536
SHARED_BYTES = 228 << 10

# The kernels of a step in BF16 or FP8 that memory bounds, with how many large tensors each reads
# and writes. A cast's bytes and their transpose count as two.
HOT = {
    "EmbedOp<Bf16>": (1, 1),
    "EmbedGradient<Bf16, 8>": (2, 1),
    "NormForward<Bf16>": (2, 3),
    "NormBackward<Bf16>": (4, 4),
    "SumBands": (1, 0),
    "RopeOp<Bf16>": (2, 1),
    "RopeAndCast": (2, 2),
    "SwiGluForward<Bf16>": (2, 3),
    "SwiGluGradients<Bf16>": (3, 6),
    "CrossEntropyRows<Bf16, 8, 256>": (1, 1),
    "CrossEntropyRows<Bf16, 8, 1024>": (1, 1),
    "FindAmax<Bf16, true>": (1, 0),
    "FindAmax<float, true>": (1, 0),
    "CastAndTranspose<Bf16>": (1, 2),
    "CastFlat<float, true>": (1, 1),
    "CastTileVectors<Bf16, true>": (1, 2),
    "CastSquareRuns<SquareRuns<float, true>, true>": (1, 1),
    "TransposeBytes": (1, 1),
    "DivideAndCastOp<Bf16>": (1, 1),
    "AccumulateOp<float, float>": (2, 1),
    "AccumulateOp<Bf16, float>": (2, 1),
    "SumSquaresByBlock": (1, 1),
    "AccumulateOp<float, Bf16>": (1, 1),
    "AdamWOp<FloatPacks, FloatPacks, FloatPacks>": (4, 3),
    "AdamWOp<Bf16Packs, Bf16Packs, Bf16Packs>": (4, 3),
    "MomentumOp<FloatPacks>": (2, 2),
    "DescentOp<FloatPacks>": (2, 1),
    "CombineOp": (2, 1),
}


def read_binary(flag):
    """Returns what cuobjdump prints for each kernel, by its name without namespaces."""
    tools, build = (Path(os.environ[name]).read_text() for name in ("TOOLS", "BUILD_TOOLS"))
    text = subprocess.check_output(
        [f"{tools}/bin/cuobjdump", "-arch=sm_90", flag, os.environ["BINARY"]],
        env={"PATH": f"{tools}/bin", "TMPDIR": os.environ["TEST_TMPDIR"]},
    )
    text = subprocess.check_output([f"{build}/bin/x86_64-conda-linux-gnu-c++filt"], input=text)
    plain = re.sub(r"(\w+|\(anonymous namespace\))::", "", text.decode()).replace(" >", ">")
    parts = re.split(r"Function :? ?void Entry<(.*)>\(.*", plain)
    names = (
        re.sub(r"^(?:Elementwise<\d+, |ForEachPack<)(.*)>$", r"\1", name) for name in parts[1::2]
    )
    return dict(zip(names, parts[2::2], strict=True))


class MachineCodeTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.code = read_binary("-sass")
        cls.resources = read_binary("-res-usage")
        assert HOT.keys() <= cls.code.keys() == cls.resources.keys(), sorted(cls.code)

    def used(self, kernel, resource):
        return int(re.search(rf"\b{resource}:(\d+)", self.resources[kernel])[1])

    def test_hot_kernels_move_their_tensors_128_bits_at_a_time(self):
        for kernel, tensors in HOT.items():
            for access, least in zip(("LDG", "STG"), tensors, strict=True):
                with self.subTest(kernel=kernel, access=access):
                    wide = re.findall(rf"\b{access}\.[\w.]*\b128\b", self.code[kernel])
                    self.assertGreaterEqual(len(wide), least)

    def test_no_kernel_uses_local_memory(self):
        for kernel, code in self.code.items():
            with self.subTest(kernel):
                self.assertEqual(self.used(kernel, "STACK") + self.used(kernel, "LOCAL"), 0)
                self.assertNotRegex(code, r"\b(LDL|STL)\b")

    def test_every_kernel_leaves_room_for_half_of_the_threads(self):
        for kernel in self.code:
            with self.subTest(kernel):
                self.assertLessEqual(self.used(kernel, "REG") * THREADS // 2, REGISTERS)
                # No block has fewer than 256 threads.
                self.assertLessEqual(self.used(kernel, "SHARED") * THREADS // 512, SHARED_BYTES)


if __name__ == "__main__":
    unittest.main()
