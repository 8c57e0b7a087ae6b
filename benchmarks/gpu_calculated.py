"""Calculates a GRPO iteration's time on an H100 from the simulated GPU's counts. It measures no time.

    PYTHONPATH=tests python benchmarks/gpu_calculated.py

The counts are linear in the layers, the vocabulary and the tokens. So they are taken at two small values of each, with
the model's real widths, and extrapolated. Attention's work is worked out from the lengths. The host's time is left out.
"""

import itertools
import json
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from simulated_cuda import counting, simulated_gpu
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf.algorithms.rl.old_logprobs import needs_recomputing
from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.backends import backend_for
from rlhf.models.layers.projections import merging
from rlhf.models.prediction import Distribution
from rlhf.rollout.draws import Choice, noise_size
from rlhf.selftest.speed import Bench
from rlhf.selftest.workload import QWEN3
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.training.model_size import Size
from rlhf.types import Tokens

BYTES_PER_SECOND, FLOPS, KERNEL_SECONDS = 2.6e12, 600e12, 2e-6
ATTENTION_FLOPS = FLOPS / 2  # assumed for PyTorch's flash kernel
LAYERS, VOCABULARIES, TOKENS = (1, 2), (512, 1024), (8, 16)
MICRO_BATCH_TOKENS = 4096  # the least that a run chooses while it has another way to fit


class SkippedMatmuls(TorchDispatchMode):
    """Only the counts matter, and a CPU would take an hour over these matmuls in 16 bits."""

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        if func._opname in ("addmm_", "normal_"):
            return args[0]
        if func._opname in ("mm", "addmm"):
            if "out" in kwargs:
                return kwargs["out"]
            return args[0].new_zeros(len(args[0]), args[1].shape[1], dtype=args[2] if len(args) > 2 else None)
        return func(*args, **kwargs or {})


def tallies(load):
    """Yields the counts of each kind of work, for each number of tokens."""
    bench = Bench(backend_for(), load)
    body = bench.random_model()
    model = bench.prepared(body, Size.of(body.config, bench.config.model))
    engine, distribution = TorchEngine(model, bench.config, bench.world, bench.precision), Distribution(load.vocabulary)

    def counted(work, *arguments):
        with counting() as tally:
            work(*arguments)
        return tally

    def merge():
        with merging(model):
            pass

    for tokens in (TOKENS[0], *TOKENS):  # the first round makes the copies and the optimizer's state
        batch, zeros = [Tokens.of([5], [6] * tokens)], torch.zeros(tokens, dtype=torch.long, device=model.device)
        terms = [language_model_term(model, batch)]
        yield "step", tokens, counted(engine.step, terms, 1.0)
        yield "step of two micro-batches", tokens, counted(engine.step, terms * 2, 1.0)
        with torch.no_grad():
            yield "scoring", tokens, counted(lambda batch: model(batch).logprobs(distribution), batch)
            yield "merging", tokens, counted(merge)
            with merging(model):
                (decoder := model.decoder(tokens, 4)).add([[5]] * tokens)
                noise = torch.ones(tokens, noise_size(load.vocabulary), device=model.device)
                inputs = Choice(distribution, None), zeros, zeros, noise
                decoder.step_and_choose(*inputs)
                yield "decoding", tokens, counted(decoder.step_and_choose, *inputs)


def time_model(load):
    """Returns a function from a kind of work and its tokens to seconds."""
    counts = defaultdict(dict)
    with SkippedMatmuls(), simulated_gpu():
        backend_for().switch_off("cuda_graphs")  # which would hide a step's kernels
        for layers, vocabulary in itertools.product(LAYERS, VOCABULARIES):
            for kind, tokens, tally in tallies(replace(load, layers=layers, vocabulary=vocabulary)):
                counts[kind][layers, vocabulary, tokens] = tally

    def seconds(kind, tokens):
        by_op, axes = defaultdict(lambda: np.zeros(3)), (LAYERS, VOCABULARIES, TOKENS)
        for corner, tally in counts[kind].items():
            places = zip((load.layers, load.vocabulary, tokens), corner, axes, strict=True)
            weight = math.prod((real - sum(ends) + end) / (2 * end - sum(ends)) for real, end, ends in places)
            for op, launches in tally.launches.items():
                by_op[op] += weight * np.array([launches, tally.read[op] + tally.written[op], tally.flops[op]])
        return sum(
            launches * KERNEL_SECONDS + max(moved / BYTES_PER_SECOND, flops / FLOPS)
            for launches, moved, flops in by_op.values()
        )

    return seconds


def calculate(load):
    """Returns each phase's seconds. Every response is charged for its prompt, although a group shares it."""
    seconds, config = time_model(load), Bench(backend_for(), load).config
    lengths, prompt = load.lengths, load.prompt_tokens
    tokens = int((lengths + prompt).sum())
    passes, steps = -(-tokens // MICRO_BATCH_TOKENS), load.rollouts // config.train.batch_size
    attention = 2 * load.layers * load.heads * load.head_size * float(((lengths + prompt) ** 2).sum()) / ATTENTION_FLOPS
    scoring = passes * seconds("scoring", tokens / passes) + attention

    sampling = seconds("merging", 0) + seconds("scoring", prompt * load.rollouts // config.rl.responses_per_prompt)
    for step in range(load.max_new_tokens):
        rows = int((lengths + 12 > step).sum())  # a finished row runs 12 more steps on average
        cache = 4 * load.layers * load.kv_heads * load.head_size * rows * (prompt + step)
        sampling += seconds("decoding", -(-rows // 64) * 64) + cache / BYTES_PER_SECOND
    one, two = (seconds(kind, tokens / passes) for kind in ("step", "step of two micro-batches"))
    phases = {
        "sampling": sampling,
        "scoring": scoring * (config.uses_reference + needs_recomputing(config, "bf16")),
        "updates": steps * one + (passes - steps) * (two - one) + 3.5 * attention,
    }
    return {"mean_response": float(lengths.mean()), **phases, "iteration": sum(phases.values())}


if __name__ == "__main__":
    for load in QWEN3:
        print(json.dumps({"shape": load.name} | {name: round(value, 1) for name, value in calculate(load).items()}))
