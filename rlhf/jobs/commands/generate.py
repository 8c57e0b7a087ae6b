"""`rlhf generate`: scored samples for the training prompts, or the best of them as SFT data."""

import hashlib
import logging
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import transformers

from reward_models.contract import Sample, Score
from rlhf.config.schema import Config
from rlhf.data.examples import Examples
from rlhf.data.order import Seeds
from rlhf.errors import InputError, RunError
from rlhf.images import data_url, with_parts
from rlhf.jobs.outputs.resumable_output import resumable_output
from rlhf.jobs.preflight.inputs import imported_code, request_digest
from rlhf.jobs.scoring import Scoring
from rlhf.types import Image, Json, Message, Prompt, as_reply

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    sample: Sample
    score: Score


@dataclass
class Selection:
    keep_best: int | None = None
    min_reward: float | None = None
    margin: float | None = None  # for pairs: how far apart two scores must be
    left_out: Counter[str] = field(default_factory=Counter)
    seen: dict[str, None] = field(default_factory=dict)  # the digests of what was kept, in order

    def choose(self, group: Sequence[Scored]) -> list[Scored]:
        kept: list[Scored] = []
        for sample, score in sorted(group, key=lambda pair: -pair.score.total) if self.keep_best else group:
            if reason := self._reason_to_drop(sample, score, len(kept)):
                self.left_out[reason] += 1
            else:
                kept.append(Scored(sample, score))
        return kept

    def rows(self, group: Sequence[Scored], options: dict[str, Json]) -> list[dict[str, Json]]:
        """Returns the output rows. A pair is two consecutive responses, so its score gap is that of a random pair."""
        if self.margin is None:
            return [_row(*each, options) for each in self.choose(group)]
        rows = []
        for pair in zip(group[::2], group[1::2], strict=True):
            worse, better = sorted(pair, key=lambda each: each.score.total)
            if not (worse.score.scored and better.score.scored) or better.score.failed:
                self.left_out["pairs with a response that was not scored"] += 1
            elif not (worse.sample.finished and better.sample.finished):
                self.left_out["pairs with a response cut at `sampling.max_new_tokens`"] += 1
            elif better.score.total - worse.score.total <= self.margin or better.sample.output == worse.sample.output:
                self.left_out["pairs too close to call"] += 1
            else:
                rows.append(_pair_row(better, worse, options))
        return rows

    def _reason_to_drop(self, sample: Sample, score: Score, kept: int) -> str | None:
        if sample.failure:
            return "the agent failed"
        if (not score.scored or score.failed) and (self.keep_best or self.min_reward is not None):
            return "not scored"
        if self.min_reward is not None and score.total < self.min_reward - 1e-9:  # a weighted sum is rounded
            return "below --min-reward"
        if not self.keep_best:
            return None
        if not sample.finished or not sample.shown.strip():
            ending = sample.turns.ending if sample.turns and sample.turns.ending != "done" else "max_new_tokens"
            return "empty" if sample.finished else f"cut at `sampling.{ending}`"
        if kept == self.keep_best:
            return "not among the best"
        content = sample.prompt.ids, sample.shown.strip(), *sample.images
        key = hashlib.blake2b(repr(content).encode(), digest_size=16).hexdigest()
        if key in self.seen:
            return "duplicate"
        self.seen[key] = None
        return None


def generate_samples(
    name: str, config: Config, output: Path, count: int, selection: Selection, limit: int | None
) -> None:
    """Writes `count` responses to each of `limit` prompts. An existing `output` must be this request's, unfinished."""
    scoring = Scoring([name], config, watches=False)
    (model,), (train, _) = scoring.models, scoring.split()
    if not train:
        raise InputError("No training prompts are left: all are held out or left out. Check `use` and `val_split`.")
    scoring.load_rewards(train)
    model.load(scoring.world.device)
    chosen = sorted(Seeds(config.seed).draw("generate", len(train), 0, min(limit or len(train), len(train))))
    options = config.model.template_options if model.chat.templated else {}
    command = [model.model.model.fingerprint, count, limit, selection.keep_best, selection.min_reward, selection.margin]
    digest = request_digest(command, config, scoring.corpus, imported_code(scoring.config))
    with closing(scoring), resumable_output(output, digest) as file:
        for batch in file.batches:
            selection.left_out = Counter(batch["left_out"])
            selection.seen |= dict.fromkeys(batch["seen"])
        size = max(1, scoring.batch_size // count)
        for start in range(len(file.batches) * size, len(chosen), size):
            seen_before = len(selection.seen)
            for index, group in _groups(scoring, train, chosen[start : start + size], count):
                rows = selection.rows(group, options)
                file.append([{"group": index} | _with_image_parts(row, output) for row in rows])
            file.end_batch({"left_out": selection.left_out, "seen": list(selection.seen)[seen_before:]})
            log.info("Sampled %d of %d prompts.", min(start + size, len(chosen)), len(chosen))
    lines = file.lines
    notes = "".join(f"; {number:,} left out ({reason})" for reason, number in selection.left_out.items())
    if not lines:
        raise RunError(f"No response was kept, so {output} was not written{notes}.")
    kind = "responses" if selection.margin is None else "model-labelled pairs of responses"
    log.info("Wrote %s: %s %s to %s prompts%s.", output, f"{lines:,}", kind, f"{len(chosen):,}", notes)
    if selection.keep_best or selection.margin is not None:
        # On data with replies, `auto` would give a model with no template a different format than it sampled in.
        flags = ["--model.name", name, "--model.chat_format", model.chat.name, "--datasets.0.path", str(output)]
        log.info("Train on it with: rlhf %s %s", "sft" if selection.keep_best else "rm", shlex.join(flags))


def _groups(
    scoring: Scoring, train: Examples[Prompt], indices: Sequence[int], count: int
) -> Iterator[tuple[int, list[Scored]]]:
    (model,), seeds = scoring.models, Seeds(scoring.config.seed)
    # Seed the rewards that draw random numbers, so that a resumed command gives the same scores.
    transformers.set_seed(int(seeds.generator("rewards", indices[0]).integers(2**32)))
    prompts = [prompt for prompt in train.take(indices) for _ in range(count)]
    generators = [seeds.generator("generate", index, k) for index in indices for k in range(count)]
    samples = scoring.sample(model, prompts, generators)
    scored = [Scored(*pair) for pair in zip(samples, scoring.score(model, samples), strict=True)]
    model.release_environments()
    for position, index in enumerate(indices):
        yield index, scored[position * count : (position + 1) * count]


def _row(sample: Sample, score: Score, template_options: dict[str, Json]) -> dict[str, Json]:
    """Uses the prompt-completion layout, in which earlier replies and a prefill are not trained on."""
    record = sample.prompt.record
    prefill = [as_reply(record.prefill)] if record.prefill else []
    extras = {"tools": record.tools, "chat_template_kwargs": template_options | record.options}
    return {
        "prompt": [*record.messages, *prefill],
        "completion": sample.completion,
        **{key: value for key, value in extras.items() if value},
        "reward": score.value,
        "parts": score.parts,
        "finished": sample.finished,
        **({"ending": sample.turns.ending} if sample.turns else {}),
        **({"earlier": sample.turns.earlier} if sample.turns and sample.turns.earlier else {}),
    }


def _with_image_parts(value: Json, output: Path) -> Json:
    """Writes each image as a typed part: its path from `output` if it is a file, and else its data."""

    def part(image: Image) -> Json:
        if isinstance(image.source, bytes):
            return {"type": "image", "image": data_url(image)}
        return {"type": "image", "image": Path(os.path.relpath(image.source, output.absolute().parent)).as_posix()}

    if isinstance(value, list):
        return [_with_image_parts(item, output) for item in value]
    if isinstance(value, dict) and "role" in value:
        return with_parts(cast(Message, value), part)
    return {key: _with_image_parts(item, output) for key, item in value.items()} if isinstance(value, dict) else value


def _pair_row(better: Scored, worse: Scored, template_options: dict[str, Json]) -> dict[str, Json]:
    """Uses the layout that `rlhf rm` and `rlhf dpo` read. A prompt that was a string stays a string."""
    row, record = _row(*better, template_options), better.sample.prompt.record
    sides = {"chosen": better.sample, "rejected": worse.sample}
    is_plain = record.plain and not better.sample.images
    return {
        "prompt": record.opening if is_plain else row["prompt"],
        **{side: sample.output if is_plain else sample.completion for side, sample in sides.items()},
        **{key: row[key] for key in ("tools", "chat_template_kwargs") if key in row},
        "rewards": [better.score.total, worse.score.total],
    }
