"""Times decoding and training against plain transformers, and against the machine's peak bandwidth and FLOP/s."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from rlhf.backends.base import Backend
from rlhf.config.schema import Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.models.io.loading import as_language_model, cast_weights
from rlhf.models.prediction import Distribution
from rlhf.models.weights.precision import Precision
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.selftest.checks import byte_tokenizer
from rlhf.types import Metrics, Tokens


@dataclass(frozen=True)
class Workload:
    """A Llama's size, how many responses it decodes at once, and the length of each prompt and response."""

    width: int
    layers: int
    vocabulary: int
    rows: int
    tokens: int


LLAMA_1B, SMALL = Workload(2048, 16, 128256, 32, 64), Workload(512, 4, 8192, 8, 24)


def measure(backend: Backend) -> Metrics:
    """Training is the forward and the backward pass, with no optimizer step."""
    load = LLAMA_1B if backend.has_own_memory and backend.total_memory() > 32 << 30 else SMALL
    device, precision = backend.device, Precision([*backend.fast_precisions(), "fp32"][0])
    dtype = precision.dtype if precision.dtype.is_floating_point else torch.float32
    config = transformers.LlamaConfig(
        vocab_size=load.vocabulary,
        hidden_size=load.width,
        intermediate_size=4 * load.width,
        num_hidden_layers=load.layers,
        num_attention_heads=load.width // 64,
        num_key_value_heads=max(1, load.width // 256),
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with device:
        plain = transformers.LlamaForCausalLM(config).eval()
    ours, weights = as_language_model(copy.deepcopy(plain).to(device), precision), plain.num_parameters()
    cast_weights(plain, dtype)
    ids = np.random.default_rng(0).integers(2, 256, (load.rows, 2 * load.tokens))
    on_device, count = backend.upload(ids), load.rows * load.tokens
    sampler = LocalSampler(ChatFormat(byte_tokenizer()), (), Sampling(max_new_tokens=load.tokens), load.rows)

    def decode() -> None:
        sampler.sample(ours, ids[:, : load.tokens].tolist(), [np.random.default_rng(row) for row in range(load.rows)])

    def generate() -> Tensor:
        prompts = on_device[:, : load.tokens]
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": True, "top_k": 0, "pad_token_id": 0}
        return plain.generate(prompts, max_new_tokens=load.tokens, **options)

    def update() -> None:
        batch = [Tokens.of(row[:1], row[1:]) for row in ids.tolist()]
        ours(batch).loss(Distribution(load.vocabulary), lambda logprobs, _: -logprobs.sum() / count)[0].backward()
        ours.zero_grad()

    def plain_update() -> None:
        plain(input_ids=on_device, labels=on_device, use_cache=False).loss.backward()
        plain.zero_grad()

    def seconds(work: Callable[[], object], repeats: int = 2) -> float:
        times = []
        for _ in range(1 + repeats):  # the first one compiles
            start = time.perf_counter()
            work()
            torch.zeros(1, device=device).item()  # waits for the device
            times.append(time.perf_counter() - start)
        return min(times[1:])

    decoding, generating, updating, plain_updating = map(seconds, (decode, generate, update, plain_update))
    square = torch.randn(4 * load.width, 4 * load.width, device=device, dtype=dtype)
    flops = 2 * len(square) ** 3 / seconds(lambda: backend.matmul(square, square, precision.name == "int16"), 3)
    source, target = torch.ones(2, 64 * load.width**2 // 2, device=device)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source), 5)
    return {
        "parameters": weights,
        "memory_gb_per_second": bandwidth / 1e9,
        "matmul_tflops": flops / 1e12,
        "decode_tokens_per_second": count / decoding,
        "decode_times_transformers": generating / decoding,
        "decode_share_of_bandwidth": load.tokens * weights * dtype.itemsize / decoding / bandwidth,
        "train_tokens_per_second": ids.size / updating,
        "train_times_transformers": plain_updating / updating,
        "train_share_of_matmul_peak": 6 * weights * ids.size / updating / flops,
    }
