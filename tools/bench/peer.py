"""The peer: Hugging Face's Llama under PyTorch FSDP2, on CPU processes of one thread each.

Each line of standard input is a `Request` in JSON, and gets one line in reply. The ranks of a run
are forked from this process, so that a whole benchmark imports PyTorch only once.
"""

import json
import os
import resource
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


@dataclass(frozen=True)
class Request:
    """The trainer's flags of the same names. Each rank has one microbatch in a step."""

    model: str
    data: str
    out: str
    ranks: int
    steps: int
    seq_len: int
    microbatch_size: int
    precision: str  # fp32, bf16, or fp8 for torchao's emulation with a scale for each tensor.
    lr: float
    weight_decay: float
    clip_norm: float
    compile: bool


def _sharded_llama(request: Request) -> torch.nn.Module:
    config = transformers.LlamaConfig.from_json_file(request.model)
    config.use_cache = False
    llama = transformers.LlamaForCausalLM(config)
    blocks = llama.model.layers
    if request.precision == "fp8":
        from torchao import float8

        float8.convert_to_float8_training(blocks, config=float8.Float8LinearConfig(emulate=True))
    ranks = distributed.init_device_mesh("cpu", (request.ranks,))
    # As in shard8, the master weights and the reductions stay in FP32.
    computed = torch.bfloat16 if request.precision == "bf16" else torch.float32
    policy = MixedPrecisionPolicy(param_dtype=computed, reduce_dtype=torch.float32)
    for module in [*blocks, llama]:
        if request.compile and module is not llama:
            module.compile()
        fully_shard(module, mesh=ranks, mp_policy=policy)
    return llama


def _adamw(llama: torch.nn.Module, request: Request) -> torch.optim.AdamW:
    by_decay: dict[float, list[torch.Tensor]] = {}
    for weight in llama.parameters():
        by_decay.setdefault(request.weight_decay if weight.dim() > 1 else 0, []).append(weight)
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
    return torch.optim.AdamW(groups, lr=request.lr, betas=(0.9, 0.95), fused=True)


def _microbatch(text: bytes, request: Request, index: int) -> torch.Tensor:
    """The rows that the trainer reads with --shuffle=false, each with its last target."""
    count, length = request.microbatch_size, request.seq_len
    starts = [(index * count + row) % ((len(text) - 1) // length) * length for row in range(count)]
    return torch.tensor([list(text[start : start + length + 1]) for start in starts])


def _run_rank(rank: int, request: Request) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    out = Path(request.out)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = distributed.FileStore(str(out / "store"), request.ranks)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=request.ranks)
    llama = _sharded_llama(request)
    adamw = _adamw(llama, request)
    with open(request.data, "rb") as file:
        step_tokens = request.ranks * request.microbatch_size * request.seq_len
        text = file.read(request.steps * step_tokens + 1)
    lines = []
    for step in range(request.steps):
        tokens = _microbatch(text, request, step * request.ranks + rank)
        start = time.perf_counter()
        logits = llama(input_ids=tokens[:, :-1]).logits.float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), request.clip_norm)
        adamw.step()
        adamw.zero_grad()
        mean = loss.detach() / request.ranks
        distributed.all_reduce(mean)
        rate = step_tokens / (time.perf_counter() - start)
        lines.append(json.dumps({"step": step + 1, "loss": mean.item(), "tokens_per_s": rate}))
    if rank == 0:
        (out / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    (out / f"{rank}.kib").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    distributed.destroy_process_group()


def main() -> None:
    # An orderly exit ends the ranks, which are daemons.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Gloo prints to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Naming the class imports it, here and not in every rank.
    model = transformers.LlamaForCausalLM.__name__
    isa = torch.backends.cpu.get_cpu_capability()
    description = f"PyTorch {torch.__version__} ({isa}), {model} of {transformers.__version__}"
    for line in sys.stdin:
        request = Request(**json.loads(line))
        torch.multiprocessing.start_processes(
            _run_rank, (request,), request.ranks, daemon=True, start_method="fork"
        )
        kib = sum(int(path.read_text()) for path in Path(request.out).glob("*.kib"))
        reply = {"mib": kib / 1024, "description": description}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
