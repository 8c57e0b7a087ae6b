"""`rlhf eval`: one model's reward and pass rate on the prompts that it did not train on."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from reward_models.contract import Reward, Sample, Score
from reward_models.totals import score_means
from rlhf.algorithms.rl.dead_ends import check_most_finish
from rlhf.algorithms.rl.evaluation import default_eval_size
from rlhf.algorithms.rl.summaries import turn_metrics
from rlhf.config.schema import Config
from rlhf.data.order import Seeds
from rlhf.errors import InputError, printable, suggest
from rlhf.images import named_images
from rlhf.intervals import rate_with_interval
from rlhf.jobs.inference import InferenceModel
from rlhf.jobs.preflight.defaults import stops_at_cuts
from rlhf.jobs.scoring import Scoring
from rlhf.models.io.checkpoint import checkpoint_at, checkpoints_in
from rlhf.models.weights.precision import Precision, candidates
from rlhf.reporting.console import console, print_table
from rlhf.types import Json, as_line

log = logging.getLogger(__name__)

_SHOWN = 3  # episodes


@dataclass(frozen=True)
class PassRule:
    """A response passes if `reward`, or else the total, is at least `least`. By default, the only reward decides."""

    reward: str | None = None
    least: float | None = None


def evaluate_model(name: str, config: Config, count: int | None, rule: PassRule) -> dict[str, Json]:
    """`count` is the K of pass@K. With None each prompt gets one response, and there is no pass rate."""
    scoring = Scoring([name], config.model_copy(update={"sampling": config.eval_sampling}))
    (model,), names = scoring.models, [reward.name for reward in scoring.reward_sets["reward"].rewards]
    if rule.reward and not any(f"{rule.reward}/".startswith(f"{known}/") for known in names):
        raise InputError(f"--pass-reward: there is no reward `{rule.reward}`. {suggest(rule.reward, names)}")
    unseen, is_held_out = scoring.unseen()
    available = unseen or scoring.split()[0]
    size = config.train.eval_size or len(unseen) or default_eval_size(len(available.by_dataset()))
    if not (prompts := available.take(chosen := available.for_evaluation(size))):
        raise InputError(f"No prompts are left: {'; '.join(map(str, scoring.corpus.tallies))}.")
    records = sum(tally.records for tally in scoring.corpus.tallies)
    if not unseen:
        log.warning("No prompts are held out, so evaluation uses training prompts. Set `val_split`.")
    elif len(unseen) < records:
        log.info("Of %d records, %d are for training and are not scored.", records, records - len(unseen))
    if len(prompts) < len(unseen):
        log.info("Evaluating %d of %d held-out prompts. --train.eval_size sets how many.", len(prompts), len(unseen))
    scoring.load_rewards(prompts)
    model.load(scoring.world.device, _training_precision(model, scoring))

    # A prompt's first response uses the same random numbers as evaluation during training.
    seeds, repeats = Seeds(config.seed), range(count or 1)
    keys = [(index, k) if k else (index,) for index in range(len(prompts)) for k in repeats]
    generators = [seeds.generator("eval", *key) for key in keys]
    repeated, samples = [prompt for prompt in prompts for _ in repeats], list[Sample]()
    scores: list[Score] = []
    with closing(scoring):
        for start in range(0, len(repeated), scoring.batch_size):
            part = slice(start, start + scoring.batch_size)
            samples += scoring.sample(model, repeated[part], generators[part])
            if stops_at_cuts(model.choices, config, model.chat):
                check_most_finish(samples, model.config.sampling.max_new_tokens)
            scores += scoring.score(model, samples[part])
            model.release_environments()
    if 2 * (cut := sum(not sample.finished for sample in samples)) > len(samples) and not config.has_turns:
        log.warning(
            "%d of %d responses were cut at %d tokens. Raise `sampling.max_new_tokens`, or set `sampling.stop` if the "
            "model does not end them.",
            cut,
            len(samples),
            model.config.sampling.max_new_tokens,
        )
    rewards = scoring.reward_sets["reward"].rewards
    trees = [prompt.record.tree for prompt in prompts]
    apart, rules = dict[str, Json](), set[PassRule]()
    for dataset, own in available.by_dataset(chosen).items():
        rows = [position * len(repeats) + k for position in own for k in repeats]
        own_scores = [scores[row] for row in rows]
        rules.add(own_rule := _rule_for(rule, [reward for reward in rewards if reward.scores(dataset)], own_scores))
        if available.shows_datasets:
            found: dict[str, Json] = {"prompts": len(own), "reward": score_means(own_scores).get("mean")}
            found["eval/length"] = float(np.mean([len(samples[row].output_ids) for row in rows]))
            found |= pass_rates(own_scores, [trees[at] for at in own], own_rule, f" in {dataset}") if count else {}
            apart |= {f"{key}/datasets/{dataset}": value for key, value in found.items()}
    # Data sets that pass by different rewards have only their own rates.
    passes = {} if not count else pass_rates(scores, trees, rules.pop()) if len(rules) == 1 else _no_rates(count)
    scored = [sample for sample, score in zip(samples, scores, strict=True) if score.scored]
    metrics: dict[str, SupportsFloat | None] = {
        **dict.fromkeys(["reward/mean", "reward/std"]),
        **{f"reward/{key}": value for key, value in score_means(scores).items()},
        "eval/length": np.mean([len(sample.output_ids) for sample in scored or samples]),
        "eval/finished": np.mean([sample.finished for sample in samples]),
        "eval/unscored": np.mean([not score.scored for score in scores]),
        **{f"eval/{key}": value for key, value in turn_metrics(samples).items()},
    }
    return {
        "model": name,
        "prompts": len(prompts),
        "held_out": bool(unseen) and is_held_out,
        "samples": len(repeats),
        "greedy": config.eval_sampling.top_k == 1,
        **{key: None if value is None else float(value) for key, value in metrics.items()},
        **passes,
        **apart,
        **({"episodes": list(map(_episode, samples[:_SHOWN], scores))} if config.has_turns else {}),
    }


def _rule_for(rule: PassRule, rewards: Sequence[Reward], scores: Sequence[Score]) -> PassRule:
    trained = [reward.name for reward in rewards if not reward.watched]
    if not any("agent" in score.parts for score in scores):  # an agent may leave the scoring to the others
        trained = [name for name in trained if name != "agent"]
    return PassRule(trained[0]) if rule == PassRule() and len(trained) == 1 else rule


def _episode(sample: Sample, score: Score) -> dict[str, Json]:
    messages = [named_images(message) for message in sample.messages]
    return {"messages": messages, "reward": score.value, "ending": sample.turns and sample.turns.ending}


def pass_rates(scores: Sequence[Score], trees: Sequence[str], rule: PassRule, where: str = "") -> dict[str, Json]:
    """Gives pass@1 and pass@K from K consecutive scores per prompt. `trees` names each prompt's conversation tree."""
    totals = [score.total if score.scored else np.nan for score in scores]
    found = [score.parts.get(rule.reward, np.nan) for score in scores] if rule.reward else totals
    values = np.reshape(found, (len(trees), -1))
    # A reward need not apply to every prompt. If it applies but gave no grade, the response fails.
    failed = np.reshape(
        [
            bool(score.failed) and (not score.scored or not rule.reward or rule.reward in score.failed)
            for score in scores
        ],
        values.shape,
    )
    count, judged = values.shape[1], ~np.isnan(values).all(1) | failed.any(1)
    if rule == PassRule():
        reason = "there are several rewards. Name the one that decides with --pass-reward, or a total with --pass-at"
    elif not judged.any():
        reason = f"`{rule.reward or 'rewards'}` scored no response"
    elif rule.least is None and not np.isin(values[~np.isnan(values)], (-1, 0, 1)).all():
        reason = f"`{rule.reward}` is not just right or wrong. Give the lowest score that passes with --pass-at"
    else:
        least = 1.0 if rule.least is None else rule.least
        reaches = values >= least - 1e-9 * max(1, abs(least))  # a weighted sum is rounded
        passed = (reaches & ~failed)[judged]
        groups = [tree for tree, kept in zip(trees, judged, strict=True) if kept]
        result: dict[str, Json] = {"pass/rule": f"{rule.reward or 'total'} >= {least:g}", "pass/prompts": len(groups)}
        for k, wins in {1: passed.mean(1), count: passed.any(1)}.items():
            rate = rate_with_interval(wins.astype(float), groups)
            result |= {f"pass@{k}": rate["rate"], f"pass@{k}/low": rate["low"], f"pass@{k}/high": rate["high"]}
        return result
    log.warning("There is no pass@%d%s, since %s.", count, where, reason)
    return _no_rates(count)


def _no_rates(count: int) -> dict[str, Json]:
    return {"pass/rule": None, **{f"pass@{k}{end}": None for k in (1, count) for end in ("", "/low", "/high")}}


def print_evaluation(result: dict[str, Json]) -> None:
    if episodes := result.get("episodes"):
        rows = [["\n".join(map(as_line, each["messages"])), each["reward"], each["ending"]] for each in episodes]
        print_table("The first episodes", ["", "reward", "ending"], rows)
    means = [[key, value] for key, value in result.items() if key.startswith(("reward", "eval"))]
    print_table("Means", ["", ""], [row for row in means if "/datasets/" not in row[0]])
    if names := [key.removeprefix("prompts/datasets/") for key in result if key.startswith("prompts/datasets/")]:
        print_table("Data sets", *_dataset_table(result, names))
    kind = {True: "held-out prompts", False: "training prompts", None: "prompts"}[result["held_out"]]
    lines = [
        f"{result['model']}: {result['samples']} {'greedy' if result['greedy'] else 'sampled'} for each of "
        f"{result['prompts']} {kind}."
    ]
    if result.get("pass/rule"):
        lines.append(f"A response passes if {result['pass/rule']}; that covers {result['pass/prompts']} prompts.")
        for key in dict.fromkeys(["pass@1", f"pass@{result['samples']}"]):
            rate, low, high = (result[key + end] for end in ("", "/low", "/high"))
            lines.append(f"{key}: {rate:.1%} (95% interval {low:.1%} to {high:.1%})")
    console.print(printable("\n".join(lines)), soft_wrap=True)


def _dataset_table(result: dict[str, Json], names: list[str]) -> tuple[list[str], list[list[Json]]]:
    rates = list(dict.fromkeys(["pass@1", f"pass@{result['samples']}"])) if "pass/rule" in result else []

    def rate(key: str, name: str) -> str:
        value, low, high = (result[f"{key}{end}/datasets/{name}"] for end in ("", "/low", "/high"))
        return "" if value is None else f"{value:.1%} ({low:.1%} to {high:.1%})"

    keys = ("prompts", "reward", "eval/length")
    rows = [[name, *(result[f"{k}/datasets/{name}"] for k in keys), *(rate(k, name) for k in rates)] for name in names]
    return ["", "prompts", "reward", "length", *rates], rows


def _training_precision(model: InferenceModel, scoring: Scoring) -> Precision | None:
    """Returns the run's precision, since another would sample other tokens. None if it is unknown or unavailable."""
    folder = Path(model.description.name)
    with suppress(InputError):
        run_checkpoints = checkpoints_in(folder.parent / "checkpoints") if folder.name == "model" else []
        if checkpoint := checkpoint_at(next(iter(run_checkpoints), folder)):
            saved = Precision(**checkpoint.state["precision"])
            if saved in candidates(scoring.config.model, scoring.world.device, saved.half_weights):
                return saved
    return None
