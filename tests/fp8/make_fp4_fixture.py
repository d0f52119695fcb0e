"""Remakes tests/fp8/fp4.json: torchao's MXFP4 bytes, and a linear layer's products in FP4.

    tools/env --name=pytorch python tests/fp8/make_fp4_fixture.py

MXFP4 is torchao's. NVFP4 emulates the rules of docs/fp4.md, since torchao orders its operations
differently, and rounds to E2M1 with torchao's conversion. Tensors are stored as their bytes in hex.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torchao
from torch import Tensor
from torch.nn.functional import pad
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, f32_to_f4_unpacked
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

TOKENS, IN, OUT = 32, 32, 16
FP4 = torch.float4_e2m1fn_x2
MODES = {
    "floor": ScaleCalculationMode.FLOOR,
    "rceil": ScaleCalculationMode.RCEIL,
    "even": ScaleCalculationMode.EVEN,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "nvfp4": {"recipe": "nvfp4"},
    "plain_nvfp4": {"recipe": "nvfp4", "hadamard": False, "weight_tiles": False},
    **{mode: {"recipe": "mxfp4", "scale_rounding": mode} for mode in MODES},
}


def mxfp4(x: Tensor, rounding: str) -> Tensor:
    padded = pad(x, (0, -x.shape[1] % 32)).contiguous()
    scales, codes = to_mx(padded, FP4, 32, MODES[rounding])
    return to_dtype(codes, scales, FP4, 32, torch.float32)[:, : x.shape[1]]


def nvfp4(x: Tensor, height: int) -> Tensor:
    blocks = x.reshape(len(x) // height, height, -1, 16)
    whole = torch.tensor(2688.0) / x.abs().max()
    wanted = blocks.abs().amax((1, 3), keepdim=True) * (whole * torch.tensor(1 / 6))
    scales = wanted.clamp(max=448).to(torch.float8_e4m3fn).float()
    factors = (1 / (scales * (1 / whole))).clamp(max=torch.finfo(torch.float32).max)
    codes = f4_unpacked_to_f32(f32_to_f4_unpacked((blocks * factors).clamp(-6, 6)))
    return (codes * scales / whole).reshape(x.shape)


def hadamard(x: Tensor) -> Tensor:
    signs = [
        [(-1) ** ((i & j).bit_count() + (0xD7E8 >> i & 1)) for j in range(16)] for i in range(16)
    ]
    mixed = x.reshape(-1, 16).double() @ (torch.tensor(signs).double() / 4)
    return mixed.bfloat16().float().reshape(x.shape)


def cast_fp4(x: Tensor, settings: dict[str, Any], is_weight: bool, over_tokens: bool) -> Tensor:
    """The values that a product sees when it sums along the rows of `x`, rounded to nearest."""
    x = pad(x, (0, -x.shape[1] % 16))
    if settings["recipe"] == "mxfp4":
        return mxfp4(x, settings.get("scale_rounding", "floor"))
    if over_tokens and settings.get("hadamard", True):
        x = hadamard(x)
    return nvfp4(x, 16 if is_weight and settings.get("weight_tiles", True) else 1)


def in_hex(tensor: Tensor) -> str:
    return bytes(tensor.contiguous().view(torch.uint8).flatten().tolist()).hex()


def variant(settings: dict[str, Any], x: Tensor, weight: Tensor, dy: Tensor) -> dict[str, object]:
    def product(a: Tensor, b: Tensor, over_tokens: bool = False) -> str:
        left = cast_fp4(a, settings, False, over_tokens)
        return in_hex(left @ cast_fp4(b, settings, not over_tokens, over_tokens).T)

    result: dict[str, object] = {
        "y": product(x, weight),
        "dx": product(dy, weight.T),
        "dw": product(dy.T, x.T, over_tokens=True),
    }
    if settings["recipe"] == "mxfp4":
        mode = MODES[settings["scale_rounding"]]
        for name, source in (("x", x), ("x_transposed", x.T.contiguous())):
            scales, codes = to_mx(source, FP4, 32, mode, is_swizzled_scales=True)
            result[name] = {"bytes": in_hex(codes), "scales": in_hex(scales)}
    return result


def matrix(rows: int, cols: int) -> Tensor:
    exponents = torch.randint(-3, 1, (rows, 1)) + torch.randint(-3, 1, (1, cols))
    return (torch.randn(rows, cols) * 2.0**exponents).bfloat16().float()


def main() -> None:
    torch.manual_seed(0)
    inputs = {"x": matrix(TOKENS, IN), "weight": matrix(OUT, IN), "dy": matrix(TOKENS, OUT)}
    fixture = {
        "torchao": torchao.__version__,
        "tokens": TOKENS,
        **{name: in_hex(tensor.bfloat16()) for name, tensor in inputs.items()},
        **{name: variant(settings, **inputs) for name, settings in VARIANTS.items()},
    }
    text = json.dumps(fixture, separators=(",", ":"))
    (Path(__file__).parent / "fp4.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
