"""`rlhf compare`: two models on the same held-out prompts."""

import itertools
import logging
import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

from reward_models.rules import repetition
from rlhf.backends.out_of_memory import each_batch
from rlhf.config.rewards import RewardSettings, with_names
from rlhf.config.schema import Config
from rlhf.data.batching import by_token_budget
from rlhf.data.order import Seeds
from rlhf.errors import InputError, RunError
from rlhf.intervals import rate_with_interval
from rlhf.jobs.inference import InferenceModel
from rlhf.jobs.scoring import Scoring
from rlhf.reporting.console import console, print_table
from rlhf.rollout.divergence import exact_kl
from rlhf.rollout.sampling import kept_states
from rlhf.rollout.transcript import Transcript
from rlhf.types import Floats

log = logging.getLogger(__name__)

_SHOWN_SAMPLES = 5


def compare_models(
    first: str, second: str, config: Config, judges: Sequence[RewardSettings], count: int
) -> dict[str, Any]:
    scoring = Scoring([first, second], config, judges or _watched(config), watches=False)
    models, reward_sets = scoring.models, scoring.reward_sets
    unseen, is_held_out = scoring.unseen()
    held_out = unseen.take(unseen.for_evaluation(count))
    if not held_out:
        raise InputError("No prompts are held out. Set the data set's `val_split`, or its `use` to eval.")
    records = [held_out[index % len(held_out)].record for index in range(count)]

    encoded = [scoring.encode(model, records) for model in models]
    scoring.load_rewards(held_out)

    sides = []
    for model, prompts in zip(models, encoded, strict=True):
        log.info("Sampling %d responses from %s.", count, model.description.name)
        model.load(scoring.world.device)
        with closing(scoring):
            transcripts = model.roll_out(prompts, [Seeds(config.seed).generator("compare", i) for i in range(count)])
        samples = [transcript.sample for transcript in transcripts]
        columns: dict[str, list[float | None]] = {
            name: [s.value for s in scoring.score(model, samples, name)] for name in reward_sets
        }
        outputs = [sample.shown for sample in samples]
        columns |= {
            "length": [len(sample.output_ids) for sample in samples],
            "repetition": [abs(value) for value in repetition(outputs)],
        }
        sides.append((columns, outputs))

    (a, a_outputs), (b, b_outputs) = sides
    trees = [record.tree for record in records]
    return {
        "models": [first, second],
        "prompts": len(held_out),
        "held_out": is_held_out,
        "win_rates": {
            name: win_rate(np.array(a[name], float), np.array(b[name], float), trees) for name in reward_sets
        },
        "means": {name: [float(np.nanmean(np.array(side[name], float))) for side in (a, b)] for name in a},
        "kl": _kl(models[0], models[1], transcripts, models[0].config.memory.micro_batch_tokens),
        "samples": [
            {
                "prompt": prompt.as_seen.text,
                "outputs": [a_outputs[i], b_outputs[i]],
                **{name: [a[name][i], b[name][i]] for name in reward_sets},
            }
            for i, prompt in enumerate(prompts)
        ],
    }


def _watched(config: Config) -> list[RewardSettings]:
    """Picks one evaluation-only reward, since their weights are just signs: `train.best_by`, or else the first."""
    if not (watched := {reward.name: reward for reward in with_names(config.rewards) if reward.use == "eval"}):
        return []
    reward = watched.get(config.train.best_by or "") or next(iter(watched.values()))
    return [reward.model_copy(update={"use": "train", "weight": math.copysign(1, reward.weight)})]


def win_rate(first: Floats, second: Floats, groups: Sequence[str]) -> dict[str, float]:
    """How often `second` is higher, with ties as halves. A pair with an unscored response, a NaN, does not count."""
    if not (both := ~np.isnan(second - first)).any():
        raise RunError("No prompt has a scored response from both models. Check that the reward applies to them.")
    return rate_with_interval((np.sign(second - first)[both] + 1) / 2, list(itertools.compress(groups, both)))


@torch.no_grad()
def _kl(first: InferenceModel, second: InferenceModel, responses: list[Transcript], budget: int) -> float | None:
    """Returns KL(second || first) on the second model's responses, or None if the first cannot read its tokens."""
    if (
        first.chat.tokenizer.get_vocab() != second.chat.tokenizer.get_vocab()
        or first.prompt_limit < second.prompt_limit
        or (first.has_images and _image_settings(first) != _image_settings(second))
    ):
        return None
    segments = [segment for response in responses for segment in response.segments]

    def summed(group: Sequence[int]) -> float:
        batch = [segments[index].tokens for index in group]
        own = second.model(batch, kept_states([turn for index in group for turn in segments[index].turns]))
        return float(exact_kl(own, first.model(batch), second.sampler.distribution).sum())

    groups = by_token_budget([len(segment.tokens) for segment in segments], budget)
    return sum(total for _, total in each_batch(summed, groups)) / len(responses)


def _image_settings(model: InferenceModel) -> object:
    return model.description.processor and model.description.processor.settings


def print_comparison(result: dict[str, Any]) -> None:
    judged = next(iter(result["win_rates"]))
    rows = [
        [sample["prompt"][-200:], sample["outputs"][0], sample[judged][0], sample["outputs"][1], sample[judged][1]]
        for sample in result["samples"][:_SHOWN_SAMPLES]
    ]
    print_table("Samples", ["prompt", "A", judged, "B", judged], rows)
    print_table("Means", ["", "A", "B"], [[name, *values] for name, values in result["means"].items()])
    lines = [
        f"A is {result['models'][0]} and B is {result['models'][1]}: {len(result['samples'])} responses each, to "
        f"{result['prompts']}{' held-out' if result['held_out'] else ''} prompts."
    ]
    kl = result["kl"]
    lines.append("KL(B || A): " + ("none, since their tokens differ" if kl is None else f"{kl:.2f} nats per response"))
    for name, wins in result["win_rates"].items():
        verdict = "B is better" if wins["low"] > 0.5 else "A is better" if wins["high"] < 0.5 else "no clear difference"
        lines.append(
            f"Win rate of B by the {name}: {wins['rate']:.1%} (95% interval {wins['low']:.1%} to {wins['high']:.1%}): "
            f"{verdict}."
        )
    rates = result["win_rates"]
    if len(rates) == 2 and rates["reward"]["low"] > 0.5 >= rates["judge"]["low"]:
        lines.append(
            "The judge does not confirm the gain in reward, so B may be exploiting the reward. Read its samples."
        )
    console.print("\n".join(lines), soft_wrap=True)
