"""Checks a backend's fast paths against their reference implementations, on a model and a few tokens."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlhf.backends.base import Backend
from rlhf.config.schema import Optimizer, Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, brief
from rlhf.models.forward.plain import PlainModel
from rlhf.models.language_model import LanguageModel, with_routes_of
from rlhf.models.layers.linear import drop_compute_copies
from rlhf.models.prediction import Distribution
from rlhf.models.scalar import ScalarModel
from rlhf.models.structure import layer_stacks, text_body
from rlhf.models.weights.precision import TOLERANCE, Precision
from rlhf.rollout.divergence import truncated_kl
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.rollout.sampling import Response
from rlhf.training.optimizers import fastest_optimizer, total_norm
from rlhf.types import Ints, Tokens
from rlhf.world import World

log = logging.getLogger(__name__)

GPU_TOKENS = 300  # several blocks of an attention kernel
CPU_TOKENS, NEW_TOKENS, _ROWS, _GRADIENTS = 24, 3, 4, 4
_LARGE_GAP = 0.1  # nats a token, in fp32


@dataclass
class Readings:
    nats: dict[str, Tensor] = field(default_factory=dict)  # compared by mean absolute difference
    vectors: dict[str, Tensor] = field(default_factory=dict)  # compared by relative error of the norm
    responses: list[Response] = field(default_factory=list)


@dataclass
class Probe:
    """Runs a little of everything that a run does, without changing the model or any random generator."""

    model: LanguageModel | ScalarModel
    precision: Precision
    text: Ints
    chat: ChatFormat
    optimizer: Optimizer
    sampling: Sampling | None = None  # None for a run that decodes nothing
    compares_distributions: bool = False
    tokens: int = CPU_TOKENS
    _routed: list[Tokens] = field(default_factory=list)  # the batch, with the routes that its first reading took

    def read(self) -> Readings:
        ids, found = self.text[: self.tokens].tolist(), Readings()
        half = len(ids) // 2
        # Fast paths exploit uneven lengths, shared prefixes and repeated tokens, so the batch has all three.
        batch = [Tokens.of(ids[:half], ids[half:]), Tokens.of(ids[:half], ids[:half]), Tokens.of(ids[-1:], ids[:half])]
        try:
            self._train(self._routed or batch, found)
            if self.sampling and isinstance(self.model, LanguageModel):
                found.responses = self._sample(self.model, self.sampling, ids)
        finally:
            drop_compute_copies(self.model)
        return found

    def disagreement(self, fast: Readings, plain: Readings) -> str | None:
        """Describes any mismatch. In 16 bits, rounding alone moves Pythia's gradient by up to a sixth."""
        nats, relative = (0.01, 0.05) if self.precision.name == "fp32" else (2 * TOLERANCE, 0.4)
        for name, expected in plain.nats.items():
            if expected.isfinite().all() and not (gap := float((fast.nats[name] - expected).abs().mean())) <= nats:
                return f"its {name} are off by {gap:.3g}"
        for name, expected in plain.vectors.items():
            size, gap = float(expected.norm()), float((fast.vectors[name] - expected).norm())
            if math.isfinite(size) and not gap <= relative * size + 1e-12:
                return f"its {name} are off by {gap / max(size, 1e-12):.0%}"
        return _sampling_mismatch(fast.responses, plain.responses, nats)

    @torch.no_grad()
    def check_sampler(self) -> None:
        """Checks that a plain model's cached decoding matches its full forward pass, which some families get wrong."""
        if not (self.sampling and isinstance(self.model, PlainModel)):
            return
        kind = self.model.model.config.model_type
        advice = "Train another model, or sample this one on a server, with `sampling.server`."
        try:
            responses = self._sample(self.model, self.sampling, self.text[:CPU_TOKENS].tolist())
            distribution = Distribution(len(self.chat.tokenizer), self.sampling.temperature)
            trained = self.model([response.tokens for response in responses]).logprobs(distribution).cpu()
        except (AttributeError, TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"A model of the family {kind} cannot be sampled from ({brief(error)}). {advice}"
            ) from None
        finally:
            drop_compute_copies(self.model)
        gap = float((trained - torch.tensor([p for response in responses for p in response.logprobs])).abs().mean())
        if gap > (_LARGE_GAP if self.precision.name == "fp32" else 5 * _LARGE_GAP):
            raise InputError(
                f"This model, of the family {kind}, samples from another distribution than it would be trained on: "
                f"their log-probs differ by {gap:.2f} nats per token. {advice}"
            )

    @torch.enable_grad()
    def _train(self, batch: list[Tokens], found: Readings) -> None:
        if isinstance(self.model, ScalarModel):
            states = self.model.states(batch).float()
            found.vectors["hidden states"] = states.detach().cpu()
            loss = (states * _slopes(states)).sum()
        else:
            prediction, distribution = self.model(batch), Distribution(self.model.vocabulary)
            self._routed = with_routes_of(batch, prediction)
            slopes = _slopes(prediction.targets).clamp(min=0)  # with zeros, as where PPO clips
            loss, logprobs = prediction.loss(distribution, lambda chunk, rows: (chunk * slopes[rows]).sum())
            found.nats["log-probs"] = logprobs.detach().cpu()
            if self.compares_distributions:
                other = replace(prediction, features=prediction.features.detach().roll(1, 0))
                with torch.no_grad():
                    divergences = truncated_kl(prediction, other, distribution, [1e-4] * len(logprobs))
                found.vectors["divergences"] = torch.cat(divergences).cpu()
        # The gradient of the lowest trained weights has passed through every layer above them.
        in_blocks = [weight for stack in layer_stacks(text_body(self.model.model)) for weight in stack.parameters()]
        weights = [weight for weight in in_blocks if weight.requires_grad][:_GRADIENTS]
        if weights and loss.requires_grad:
            gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
            found.vectors["gradients"] = torch.cat([part.flatten()[: 1 << 16].float().cpu() for part in gradients])
        found.vectors |= self._step(loss.device)

    def _step(self, device: torch.device) -> dict[str, Tensor]:
        start = torch.linspace(-1, 1, 8 * 40, device=device).view(8, 40)
        weight = nn.Parameter(start.clone())
        optimizer = fastest_optimizer([{"params": [weight], "lr": 0.1, "weight_decay": 1.0}], self.optimizer)
        for gradient in (_slopes(start), start.clone()):
            weight.grad = gradient
            optimizer.step()
        return {"optimizer steps": (weight.detach() - start).cpu(), "gradient norms": total_norm([start]).cpu()}

    def _sample(self, model: LanguageModel, sampling: Sampling, prompt: list[int]) -> list[Response]:
        settings = sampling.model_copy(update={"max_new_tokens": NEW_TOKENS, "min_new_tokens": 0, "stop": []})
        prompts = [prompt, prompt, prompt[:15], prompt[:3][::-1]]  # the third crosses into a new cache page
        generators = [np.random.default_rng(row) for row in range(_ROWS)]
        return LocalSampler(self.chat, (), settings, _ROWS).sample(model, prompts, generators)


def _slopes(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).float().cos().view(like.shape)


def _sampling_mismatch(fast: Sequence[Response], plain: Sequence[Response], nats: float) -> str | None:
    """Both used the same random numbers, but rounding may still change a token and everything after it."""
    if not plain or not all(np.isfinite(response.logprobs).all() for response in plain):
        return None
    alike = [
        (ours, expected, position)
        for ours, expected in zip(fast, plain, strict=True)
        for position in range(len(expected.ids))
        if ours.ids[: position + 1] == expected.ids[: position + 1]
    ]
    if len(alike) <= len(plain):
        return "it samples different tokens"
    if not (gap := np.mean([abs(a.logprobs[at] - b.logprobs[at]) for a, b, at in alike])) <= nats:
        return f"its sampled log-probs are off by {gap:.3g}"
    if not np.median([abs(a.cutoffs[at] - b.cutoffs[at]) - 3 * nats * b.cutoffs[at] for a, b, at in alike]) <= 0:
        return "its top-k or top-p cutoff differs"
    return None


def verdicts(backend: Backend, probe: Probe) -> dict[str, str | None]:
    """Maps each enabled path that the probe reaches to what is wrong with it, or to None."""
    if not (names := backend.fast_paths()):
        return {}
    with backend.only(), sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused kernels get Pythia's gradient wrong
        plain = probe.read()
    reached: set[str] = set()

    def fault(*paths: str) -> str | None:
        with backend.only(*paths), backend.noting(reached):
            try:
                return probe.disagreement(probe.read(), plain)
            except Exception as error:  # a compiler or a driver may raise anything
                return f"it failed with {brief(error)}"

    found: dict[str, str | None] = dict.fromkeys(names)
    if fault(*names):
        # Test each path together with the earlier ones that passed, since a path may build on another.
        for index, name in enumerate(names):
            found[name] = fault(*(other for other in names[:index] if not found[other]), name)
    return {name: cause for name, cause in found.items() if cause or name in reached}


def check_paths(backend: Backend, probe: Probe) -> dict[str, str | None]:
    """Switches off what fails on this rank, and returns the verdicts for `agree_on_paths`."""
    found = verdicts(backend, probe)
    for name in filter(found.get, found):
        backend.switch_off(name)
    probe.check_sampler()
    return found


def agree_on_paths(world: World, found: dict[str, str | None]) -> list[str]:
    """Switches off what failed on any rank, and returns the paths that the run uses. Every rank must call this."""
    everywhere, backend = world.gather(found), world.backend
    faults = {name: (rank, cause) for rank, own in enumerate(everywhere) for name, cause in own.items() if cause}
    for name, (rank, cause) in faults.items():
        backend.switch_off(name)
        log.warning(
            "The fast path `%s` is switched off: %s%s. The run continues with the slower reference code. Please "
            "report this with the output of `rlhf selftest`.",
            name,
            cause,
            f" on rank {rank}" if world.size > 1 else "",
        )
    used = [name for name in backend.fast_paths() if any(name in own for own in everywhere)]
    log.info("Fast paths: %s.", ", ".join(used) or "none")
    return used
