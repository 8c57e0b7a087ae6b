"""The metrics and the log lines of a set of episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reward_models.contract import Sample
from reward_models.totals import score_means
from rlhf.algorithms.rl.controls import Moments
from rlhf.algorithms.rl.critic import bootstrapped_share, explained_variance, foresight
from rlhf.algorithms.rl.learning_signal import uniform_groups
from rlhf.algorithms.rl.traces import trace
from rlhf.config.schema import RL
from rlhf.data.templates.chat import ChatFormat
from rlhf.images import named_images, thumbnail
from rlhf.rollout.collector import Rollouts
from rlhf.rollout.episode import Episode, by_dataset, by_group
from rlhf.rollout.running_episode import ENDINGS
from rlhf.rollout.tools import FAULTS
from rlhf.types import Json, Message, Metrics


@dataclass(frozen=True)
class Summary:
    """Means over the scored episodes, and shares of all of them."""

    scores: Metrics  # `mean`, `std` and `parts/NAME`; the first two are missing if nothing is scored
    turns: Metrics
    scored: int
    kl: float | None  # in nats a response; None without a reference
    teacher_kl: float | None  # in nats a token; None without a teacher
    entropy: float
    length: float
    finished: float
    distinct: float
    unscored: float
    cut: float  # unfinished, though no agent failed
    uniform_groups: float


def summarize(episodes: Sequence[Episode], has_reference: bool) -> Summary:
    scored = [episode for episode in episodes if episode.score.scored]
    counted = scored or episodes
    logprobs = np.concatenate([episode.logprobs for episode in counted])
    to_teacher = np.concatenate([[], *(e.teacher_kl for e in episodes if e.teacher_kl is not None)])
    return Summary(
        scores=score_means([episode.score for episode in episodes]),
        turns=turn_metrics([episode.sample for episode in episodes]),
        scored=len(scored),
        kl=float(np.mean([episode.kl.sum() for episode in counted])) if has_reference else None,
        teacher_kl=float(to_teacher.mean()) if len(to_teacher) else None,
        entropy=float(-logprobs.mean()) if len(logprobs) else 0.0,
        length=float(np.mean([len(episode.logprobs) for episode in counted])),
        finished=float(np.mean([episode.sample.finished for episode in episodes])),
        distinct=len({episode.sample.output for episode in counted}) / len(counted),
        unscored=(len(episodes) - len(scored)) / len(episodes),
        cut=float(np.mean([not (episode.sample.finished or episode.sample.failure) for episode in episodes])),
        uniform_groups=len(uniform_groups(episodes)) / len(by_group(episodes)),
    )


def turn_metrics(samples: Sequence[Sample]) -> Metrics:
    """Means over the episodes. It is empty if they had no tools, environment or agent."""
    if not (turns := [sample.turns for sample in samples if sample.turns]):
        return {}
    columns: dict[str, Sequence[int]] = {
        "episodes/turns": [len(each.lengths) for each in turns],
        **{f"episodes/ended/{ending}": [each.ending == ending for each in turns] for ending in ENDINGS},
        **{f"tools/{event}": [each.events[event] for each in turns] for event in ("calls", *FAULTS, "cut")},
    }
    if any(each.events["segments"] or each.failure for each in turns):  # an agent ran them
        columns["episodes/segments"] = [each.events["segments"] for each in turns]
        columns |= {f"episodes/ended/{end}": [each.ending == end for each in turns] for end in ("error", "timeout")}
    return {name: float(np.mean(values)) for name, values in columns.items()}


def update_metrics(results: Sequence[Metrics | None], settings: RL, is_idle: bool) -> Metrics:
    """Means over the optimizer steps. An iteration that had nothing to train on logs its losses as 0."""
    if is_idle:
        names = ["losses/policy_loss", "losses/total_loss", "policy/approx_kl", "policy/clipfrac", "grad_norm"]
        return dict.fromkeys([*names, "losses/value_loss"] if settings.objective.uses_critic else names, 0.0)
    if not (taken := [result for result in results if result]):
        return {}
    means = {key: sum(result[key] for result in taken) / len(taken) for key in taken[0]}
    return means | {"policy/sampler_drift": taken[0]["policy/sampler_drift"]}


def rollout_metrics(summary: Summary, rollouts: Rollouts, moments: Moments, kl_coef: float, settings: RL) -> Metrics:
    """`summary` is of the first draw, which resampling has not biased."""
    seconds = rollouts.seconds
    metrics = {
        **{f"rollout_scores/{key}": value for key, value in summary.scores.items()},
        **summary.turns,
        "rollout_scores/running_mean": moments.mean,
        "rollout_scores/running_std": moments.std,
        **({} if summary.kl is None else {"policy/kl": summary.kl, "policy/sqrt_kl": math.sqrt(max(summary.kl, 0))}),
        "policy/entropy": summary.entropy,
        "kl_ctl_value": kl_coef,
        "rollout/length": summary.length,
        "rollout/finished": summary.finished,
        "rollout/distinct": summary.distinct,
        "rollout/unscored": summary.unscored,
        "rollout/cut": summary.cut,
        **{f"time/rollout_{phase}": value for phase, value in seconds.items()},
        "time/rollout_time": seconds["generate"] + seconds["score"] + seconds["reference"],
    }
    if settings.objective.uses_groups:
        metrics["rollout/uniform_groups"] = summary.uniform_groups
    if summary.teacher_kl is not None:
        metrics["rollout/teacher_kl"] = summary.teacher_kl
    if settings.resample:
        metrics["rollout/sampled"] = rollouts.sampled
    return metrics


def dataset_metrics(episodes: Sequence[Episode], is_evaluation: bool = False) -> Metrics:
    """Each data set's mean reward and length, and in training its share of the rollouts."""
    metrics, (reward, kind) = Metrics(), ("reward", "eval") if is_evaluation else ("rollout_scores", "rollout")
    for name, own in by_dataset(episodes).items():
        summary = summarize(own, has_reference=False)
        found = {
            reward: summary.scores.get("mean"),
            f"{kind}/length": summary.length,
            f"{kind}/teacher_kl": summary.teacher_kl,
            f"{kind}/share": None if is_evaluation else len(own) / len(episodes),
        }
        metrics |= {f"{key}/datasets/{name}": value for key, value in found.items() if value is not None}
    return metrics


def advantage_metrics(episodes: Sequence[Episode], settings: RL) -> Metrics:
    """How often the reward's clip applied, and how good the critic is."""
    metrics, scored = {}, [episode for episode in episodes if episode.score.scored]
    if limit := settings.clip_reward:
        clipped = [np.abs(episode.scaled_scores).max() > limit for episode in scored]
        metrics["rollout/saturated"] = float(np.mean(clipped or [0]))
    if settings.objective.uses_critic and scored:
        metrics["critic/explained_variance"] = explained_variance(scored)
        metrics["critic/foresight"] = foresight(scored)
        if settings.lam == "auto":
            metrics["critic/bootstrapped_share"] = bootstrapped_share(scored)
    return metrics


def off_policy_metrics(episodes: Sequence[Episode], version: int, cap: float) -> Metrics:
    """How far the samples are from the policy that trains on them."""
    weights = np.concatenate([episode.importance(cap) for episode in episodes])
    metrics = {
        "rollout/staleness": np.mean([version - episode.versions.min() for episode in episodes if episode.segments]),
        "policy/importance": weights.mean(),
        "policy/importance_capped": np.mean(weights >= cap - 1e-9),
    }
    if gaps := [e.logprobs - e.sampler_logprobs for e in episodes if e.sampler_logprobs is not None]:
        metrics["policy/sampler_drift"] = np.abs(np.concatenate(gaps)).mean()
    return {key: float(value) for key, value in metrics.items()}


def _logged(messages: Sequence[Message]) -> list[dict[str, Json]]:
    return [named_images(message, thumbnail) for message in messages]


def episode_rows(episodes: Sequence[Episode], settings: RL, chat: ChatFormat) -> list[dict[str, Json]]:
    """The lines for rollouts.jsonl. With a critic, the two best and the two worst of them have a trace."""
    # The data order is regular, so the first groups alone might never hold one of the data sets.
    firsts = [own[0] for own in by_dataset(episodes).values() if settings.logged_rollouts]
    groups = {episode.group for episode in (*episodes[: settings.logged_rollouts], *firsts)}
    logged = [episode for episode in episodes if episode.group in groups]
    ranked = sorted((episode for episode in logged if episode.score.scored), key=lambda episode: episode.score.total)
    traced = {id(episode) for episode in ranked[:2] + ranked[-2:] if settings.objective.uses_critic}
    return [
        {
            "group": episode.group,
            "dataset": episode.dataset,
            "messages": _logged(replace(episode.sample, prompt=episode.sample.prompt.as_seen).messages),
            "reward": episode.score.value,
            "parts": episode.score.parts,
            "finished": episode.sample.finished,
            **({"ending": episode.sample.turns.ending} if episode.sample.turns else {}),
            **(
                {"earlier": list(map(_logged, turns.earlier))}
                if (turns := episode.sample.turns) and turns.earlier
                else {}
            ),
            **({"notes": episode.score.notes} if episode.score.notes else {}),
            **(
                {"trace": trace(episode, chat, episode.reward_divisor, episode.reward_shift)}
                if id(episode) in traced
                else {}
            ),
        }
        for episode in logged
    ]
