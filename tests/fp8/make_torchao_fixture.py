"""Remakes tests/fp8/torchao.json: what torchao's emulated FP8 linear layer computes.

    tools/env --name=pytorch python tests/fp8/make_torchao_fixture.py

Inputs are whole numbers times a power of two for each row and column, so that they are exact and
short in JSON, and so that rows differ enough for the recipes to give different results.
"""

import json
from dataclasses import replace
from pathlib import Path

import torch
import torchao
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

TOKENS, IN, OUT = 24, 32, 16


def matrix(rows: int, cols: int) -> torch.Tensor:
    exponents = torch.randint(-7, 1, (rows, 1)) + torch.randint(-7, 1, (1, cols))
    return torch.randint(-999, 1000, (rows, cols)) * 2.0**exponents


def numbers(tensor: torch.Tensor | None) -> list[float]:
    assert tensor is not None
    return [float(f"{value:.9g}") for value in tensor.flatten().tolist()]


def products(
    recipe: str, x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor
) -> dict[str, list[float]]:
    model = torch.nn.Sequential(torch.nn.Linear(IN, OUT, bias=False))
    model.load_state_dict({"0.weight": weight})
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    convert_to_float8_training(model, config=config)
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(dy)
    return {"y": numbers(y), "dx": numbers(x.grad), "dw": numbers(model[0].weight.grad)}


def main() -> None:
    torch.manual_seed(0)
    x, weight, dy = matrix(TOKENS, IN), matrix(OUT, IN), matrix(TOKENS, OUT)
    fixture = {
        "torchao": torchao.__version__,
        "tokens": TOKENS,
        "x": numbers(x),
        "weight": numbers(weight),
        "dy": numbers(dy),
        "current": products("tensorwise", x, weight, dy),
        "rowwise": products("rowwise", x, weight, dy),
    }
    text = json.dumps(fixture, separators=(",", ":"))
    (Path(__file__).parent / "torchao.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
