"""The models and batches that are timed, and the arithmetic that they need."""

from dataclasses import dataclass

RANKS = 2
# Left out of every figure. They allocate, compile and fill the amax histories.
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Workload:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_heads: int
    seq_len: int
    microbatch_size: int  # A step has one microbatch for each of `RANKS`.
    steps: int
    vocabulary: int = 256
    tied: bool = False

    def config(self) -> dict[str, object]:
        """The Hugging Face config.json that both sides are given."""
        return {
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": self.tied,
        }

    def flops_per_token(self) -> int:
        """Of the products alone: 6 * (weights + layers * hidden * (seq_len + 1)).

        A multiply-add is two operations, and each forward product has two in the backward pass.
        `weights` leaves out the embedding, which is a look-up. Attention counts only what is not
        masked: on average a token meets (seq_len + 1) / 2 keys, and as many values.
        """
        keys = self.hidden // self.heads * self.key_heads
        block = self.hidden * (2 * self.hidden + 2 * keys + 3 * self.intermediate)
        weights = self.layers * block + self.hidden * self.vocabulary
        return 6 * (weights + self.layers * self.hidden * (self.seq_len + 1))


WORKLOADS = {
    "tiny": Workload(128, 384, 4, 4, 2, seq_len=128, microbatch_size=8, steps=22),
    "small": Workload(256, 768, 4, 4, 2, seq_len=256, microbatch_size=4, steps=11),
    "wide": Workload(768, 2048, 8, 12, 4, seq_len=128, microbatch_size=1, steps=7),
    "135m": Workload(
        576, 1536, 30, 9, 3, seq_len=256, microbatch_size=2, steps=5, vocabulary=49152, tied=True
    ),
}

FP8_RECIPES = ("current", "rowwise", "blockwise", "mxfp8")  # All except the default, `delayed`.
FP4_RECIPES = ("nvfp4", "mxfp4")

# The ways to train, in the order in which they take turns. The last two are the peer's.
SIDES = ("threads", "one_rank", "mpi", "eager", "compiled")


@dataclass(frozen=True)
class Run:
    workload: str
    precision: str = "fp32"  # Or a recipe.
    side: str = "threads"

    @property
    def is_peer(self) -> bool:
        return self.side in ("eager", "compiled")

    @property
    def ranks(self) -> int:
        return 1 if self.side == "one_rank" else RANKS

    def __str__(self) -> str:
        return f"{self.workload} {self.precision} {self.side}"
