"""Times decoding and updates against plain transformers, and against the machine's measured limits."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count

import numpy as np
import torch
from torch.profiler import DeviceType, profile
from transformers import PreTrainedModel

from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.backends.base import Backend
from rlhf.config import load_config
from rlhf.config.schema import Config, Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.jobs.preflight.sizes import choose_memory
from rlhf.json_lines import Row
from rlhf.models.io.loading import as_language_model
from rlhf.models.language_model import LanguageModel
from rlhf.models.weights import storage, tuning
from rlhf.models.weights.precision import Precision, candidates
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.rollout.sampling import Response
from rlhf.selftest import baseline
from rlhf.selftest.workload import QWEN3, SMALL, Workload, byte_tokenizer
from rlhf.training import costs
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.training.model_size import Size
from rlhf.types import Tokens
from rlhf.world import World

_GROUP, _TIMED_STEPS, _KERNELS = 4, 4, 10
_SUMMARY = """{parameters:,} weights, {precision}; limits of {memory_gb_per_second:,.0f} GB/s and \
{matmul_tflops:,.2f} TFLOP/s
decoding: {decode_tokens_per_second:,.0f} tokens/s, {decode_share_of_bandwidth:.0%} of the bandwidth limit, \
{decode_times_transformers:.1f} times transformers
updates: {train_tokens_per_second:,.0f} tokens/s, {train_share_of_matmul_peak:.0%} of the matmul limit, \
{train_times_transformers:.1f} times transformers"""


def workloads(backend: Backend) -> list[Workload]:
    memory = backend.total_memory() * backend.has_own_memory
    return [load for load in QWEN3 if load.needs_gib * costs.GIB <= memory] or [SMALL]


def measure(backend: Backend, load: Workload) -> Row:
    gc.collect()
    bench = Bench(backend, load)
    figures = bench.limits() | bench.compare()
    kernels = [
        f"{each['share']:4.0%} of {phase}: {each['name'][:100]}"
        for phase, listed in figures["kernels"].items()
        for each in listed
    ]
    return {"detail": "\n".join([_SUMMARY.format_map(figures), *kernels]), "figures": figures}


class Bench:
    def __init__(self, backend: Backend, load: Workload) -> None:
        self.backend, self.load, self.world = backend, load, World(backend.device)
        self.config: Config = load_config([load.settings], {"optimizer.lr": 1e-6})
        self.precision: Precision = candidates(self.config.model, backend.device, has_masters=False)[0]
        self.dtype = self.precision.dtype if self.precision.dtype.is_floating_point else torch.float32
        self.chat = ChatFormat(byte_tokenizer(load.vocabulary))
        distinct = self.chat.tokenizer(load.prompts(load.rollouts // _GROUP))["input_ids"]
        self.prompts = [ids for ids in distinct for _ in range(_GROUP)]

    def limits(self) -> Row:
        """A large matmul's FLOP/s, and a large copy's bytes read and written per second."""
        side, device = (
            8192 if self.backend.is_gpu and self.load.width > 512 else 4 * self.load.width,
            self.backend.device,
        )
        square = torch.randn(side, side, device=device, dtype=self.dtype)
        source, target = torch.randn(2, 4 * side * side, device=device)
        matmul = partial(self.backend.matmul, square, square, self.precision.name == "int16")
        best = [min(self._seconds(work, 4) for _ in range(3)) for work in (matmul, lambda: target.copy_(source))]
        self.flops, self.bandwidth = 2 * side**3 / best[0], 2 * source.nbytes / best[1]
        return {"matmul_tflops": self.flops / 1e12, "memory_gb_per_second": self.bandwidth / 1e9}

    def compare(self) -> Row:
        """The profiler seems to slow every later launch in its process, so it runs last."""
        batches = self._batches()
        generating, plain_updating = self._time_transformers(batches)
        gc.collect()
        size = Size.of(self.load.config, self.config.model)
        model = self.prepared(self.random_model(), size)
        briefly, decoding, responses = self._time_decoding(model)
        engine, timed = TorchEngine(model, self.config, self.world, self.precision), list(chain(*batches))

        def step(batch: list[Tokens]) -> None:
            engine.step([language_model_term(model, batch)], 1.0)

        updating = self._time_steps(step, batches)
        with profile() as profiler:
            self._seconds(partial(step, batches[0]))
        engine.optimizer.state.clear()  # which makes room for the cache
        kernels = {"decoding": self._decoding_kernels(model), "updates": _dearest(profiler)}
        return {
            "parameters": size.total,
            "precision": str(self.precision),
            "decode_rows": self.config.memory.decode_rows,
            "micro_batch_tokens": self.config.memory.micro_batch_tokens,
            "decode_tokens_per_second": sum(len(response.ids) for response in responses) / decoding,
            "decode_times_transformers": generating / briefly,
            "decode_share_of_bandwidth": self._least_bytes(size, responses) / decoding / self.bandwidth,
            "train_tokens_per_second": sum(map(len, timed)) / updating,
            "train_times_transformers": plain_updating / updating,
            "train_share_of_matmul_peak": self._least_flops(size, timed) / updating / self.flops,
            "kernels": kernels,
        }

    @property
    def _short(self) -> int:
        """`generate` is slow, so both sides decode short responses for that comparison."""
        return max(2, self.load.max_new_tokens // 8)

    def _time_decoding(self, model: LanguageModel) -> tuple[float, float, list[Response]]:
        """Returns the seconds for short responses, the seconds for whole ones, and those."""
        responses: list[Response] = []
        self._sample(model, 2)
        briefly = self._seconds(lambda: self._sample(model, self._short, ends=False))
        return (
            briefly,
            self._seconds(lambda: responses.extend(self._sample(model, self.load.max_new_tokens))),
            responses,
        )

    def _batches(self) -> list[list[Tokens]]:
        random, size = np.random.default_rng(0), self.config.train.batch_size
        pairs = zip(self.prompts, random.permutation(self.load.lengths), strict=True)
        examples = [Tokens.of(ids, list(random.integers(self.load.vocabulary, size=count))) for ids, count in pairs]
        return [examples[start : start + size] for start in range(0, len(examples), size)][:_TIMED_STEPS]

    def _time_transformers(self, batches: list[list[Tokens]]) -> tuple[float, float]:
        baseline.generate(model := self.random_model(), self.prompts, 2)
        generating = self._seconds(partial(baseline.generate, model, self.prompts, self._short))
        return generating, self._time_steps(baseline.trainer(model, self.config.model, self.dtype), batches)

    def random_model(self) -> PreTrainedModel:
        return self.load.model(self.backend.device, self.dtype)

    def prepared(self, model: PreTrainedModel, size: Size) -> LanguageModel:
        """Prepares the model and chooses the sizes as a run would."""
        backend, tokens = self.backend, self.load.prompt_tokens + self.load.max_new_tokens
        setup = costs.Setup(1, backend.has_own_memory, self.precision, device_bytes=backend.total_memory())
        estimate = partial(costs.estimate_memory, size=size, setup=setup, tokens=tokens, samples=True)
        memory = choose_memory(self.config, model.config, self.world, setup, estimate)
        self.config = self.config.model_copy(update={"memory": memory})
        settings = self.config.model
        tuning.freeze(model, settings, has_new_tokens=False)
        frozen = storage.downcast_frozen(model, self.dtype, tables=True)
        if settings.lora:
            as_language_model(model, self.precision)
            tuning.add_lora(model, settings.lora, settings)
        for weight in set(model.parameters()) - frozen:
            weight.data = weight.data.float()
        if memory.gradient_checkpointing:
            tuning.use_gradient_checkpointing(model)
        return as_language_model(model, self.precision)

    def _sample(
        self, model: LanguageModel, tokens: int, ends: bool = True, poll: Callable[[], None] = lambda: None
    ) -> list[Response]:
        sampler = LocalSampler(
            self.chat, self.load.end_ids, Sampling(max_new_tokens=tokens), self.config.memory.decode_rows
        )
        sampler.keeps_states, sampler.stops = False, sampler.stops if ends else replace(sampler.stops, end_ids=())
        return sampler.sample(model, self.prompts, list(map(np.random.default_rng, range(len(self.prompts)))), poll)

    def _decoding_kernels(self, model: LanguageModel) -> list[Row]:
        """Profiles two bursts of steps, a third of the way to the limit."""
        profiler, bursts, first = profile(), count(), self.load.max_new_tokens // 3 // self.backend.sync_interval

        def poll() -> None:
            if (burst := next(bursts)) in (first, first + 2):
                self._wait()
                (profiler.start if burst == first else profiler.stop)()
            if burst == first + 2:
                raise StopIteration

        with suppress(StopIteration):
            self._sample(model, self.load.max_new_tokens, poll=poll)
        return _dearest(profiler)

    def _least_bytes(self, size: Size, responses: Sequence[Response]) -> int:
        """Each step reads the weights and the live rows' KV cache once, with a group's prompt counted once."""
        lengths = np.array([len(response.ids) for response in responses]).reshape(-1, _GROUP)
        cached = (lengths * (lengths - 1) // 2).sum() + self.load.prompt_tokens * lengths.max(1).sum()
        return self.dtype.itemsize * int(lengths.max() * (size.blocks + size.head) + size.cached * cached)

    def _least_flops(self, size: Size, examples: Sequence[Tokens]) -> float:
        """The matmuls and causal attention, with a group's prompt counted once. Frozen weights get no gradient."""
        prompt, lengths = self.load.prompt_tokens, np.array(list(map(len, examples)))
        repeats, targets = len(lengths) * (1 - 1 / _GROUP), (lengths - prompt).sum()
        matmuls = size.blocks * (lengths.sum() - repeats * prompt) + size.head * targets
        attention = 6 * sum(block.queries for block in size.each) * ((lengths**2).sum() - repeats * prompt**2)
        return float((4 if self.load.lora else 6) * matmuls + attention)

    def _time_steps(self, step: Callable[[list[Tokens]], object], batches: list[list[Tokens]]) -> float:
        for batch in batches:  # these compile, and allocate all the memory
            step(batch)
        return self._seconds(lambda: list(map(step, batches)))

    def _seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self._wait()
        return (time.perf_counter() - start) / repeats

    def _wait(self) -> None:
        torch.zeros(1, device=self.backend.device).item()


def _dearest(profiler: profile) -> list[Row]:
    """Returns the kernels that took longest, or on a CPU the operators."""
    events, times = profiler.events(), Counter[str]()
    on_device = [each for each in events if each.device_type == DeviceType.CUDA and not each.is_user_annotation]
    for event in on_device or events:
        times[event.name] += event.device_time if on_device else event.self_cpu_time_total
    return [
        {"name": name, "share": spent / times.total(), "milliseconds": spent / 1000}
        for name, spent in times.most_common(_KERNELS)
    ]
