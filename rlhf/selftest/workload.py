"""Random models in the shapes of real ones, and the rollouts that they are timed on."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlhf.types import Ints, Json

_ENDS_PER_LIMIT = 1.2  # then a response has 58% of the limit on average, and three in ten reach it


@dataclass(frozen=True)
class Workload:
    """A Qwen3's sizes, and those of one iteration."""

    name: str
    width: int
    mlp_width: int
    layers: int
    heads: int
    needs_gib: int = 0  # of GPU memory, for plain transformers too
    lora: bool = False
    ties_embeddings: bool = True
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151_936
    rollouts: int = 256
    prompt_tokens: int = 128
    max_new_tokens: int = 1024

    @property
    def end_ids(self) -> tuple[int, ...]:
        """A random model draws all tokens about equally often, so the number of end tokens sets a response's length."""
        count = math.ceil(_ENDS_PER_LIMIT * self.vocabulary / self.max_new_tokens)
        return 0, *range(self.vocabulary - count + 1, self.vocabulary)

    @property
    def lengths(self) -> Ints:
        """The responses' lengths, as evenly spaced quantiles of what the model draws."""
        quantiles = (np.arange(self.rollouts) + 0.5) / self.rollouts
        unlimited = np.log(quantiles) / np.log1p(-len(self.end_ids) / self.vocabulary)
        return np.ceil(unlimited).clip(max=self.max_new_tokens).astype(np.int64)

    @property
    def settings(self) -> dict[str, Json]:
        return {
            "model": {"lora": {} if self.lora else None},
            "rl": {"algorithm": "grpo", "rollouts": self.rollouts, "epochs": 1},
            "sampling": {"max_new_tokens": self.max_new_tokens},
        }

    def prompts(self, count: int) -> list[str]:
        """Each letter is one token."""
        letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (count, self.prompt_tokens))
        return list(map("".join, letters))

    @property
    def config(self) -> transformers.PreTrainedConfig:
        return transformers.Qwen3Config(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_size,
            tie_word_embeddings=self.ties_embeddings,
            eos_token_id=list(self.end_ids),
            dtype=torch.bfloat16,
        )

    def model(self, device: torch.device, dtype: torch.dtype) -> transformers.PreTrainedModel:
        torch.manual_seed(0)
        with device:
            return transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype).eval()


QWEN3 = (
    Workload("0.6B", 1024, 3072, 28, 16, needs_gib=38),
    Workload("1.7B", 2048, 6144, 28, 16, needs_gib=70),
    Workload("8B-LoRA", 4096, 12288, 36, 32, needs_gib=70, lora=True, ties_embeddings=False),
)
SMALL = Workload(
    "small", 512, 2048, 4, 4, kv_heads=2, vocabulary=8192, rollouts=16, prompt_tokens=24, max_new_tokens=48
)


def byte_tokenizer(vocabulary: int = 0) -> transformers.PreTrainedTokenizerFast:
    """Encodes each byte as a token. Made-up words fill the rest of `vocabulary`."""
    symbols = ["<|end|>", "<|padding|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"Ġw{index}" for index in range(len(symbols), vocabulary)]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=symbols[0], pad_token=symbols[1])
