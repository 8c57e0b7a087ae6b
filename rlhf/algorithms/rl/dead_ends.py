"""Stops a run that cannot learn from its rollouts: most are unscored or truncated, or a tool always fails."""

import logging
from collections import Counter, deque
from collections.abc import Sequence

from reward_models.contract import Sample
from rlhf.config.schema import Config
from rlhf.errors import BadSettings, RunError, excerpt
from rlhf.rollout.episode import Episode, by_dataset

log = logging.getLogger(__name__)

_ENOUGH_EPISODES, _ENOUGH_ITERATIONS = 32, 3  # a small batch may be bad by chance
_ENOUGH_HELD_OUT, _ENOUGH_OF_ONE_DATASET = 8, 128
_ENOUGH_CALLS, _ENOUGH_CALLS_AT_THE_END = 16, 2
_FAILED = "The agent failed in %d of the last %d rollouts, most often since %s."


class DeadEnds:
    """The counts restart when a run resumes, since the cause may have been fixed."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._recent: deque[Counter[str]] = deque(maxlen=_ENOUGH_ITERATIONS)
        self._failures = Counter[str]()  # per tool, since the last iteration in which it worked
        self._unscored = Counter[str]()  # per data set, since its last score
        self._has_worked: set[str] = set()
        self._cause = ""  # of the agent's latest failures

    def check(self, episodes: Sequence[Episode], is_last: bool) -> None:
        """Every rank has the same episodes, so either all of them raise or none does."""
        self._check_tools(episodes, is_last)
        self._check_some_train(episodes, is_last)
        self._check_each_dataset(episodes)

    def _check_each_dataset(self, episodes: Sequence[Episode]) -> None:
        """The other data sets may hide one that has stopped training."""
        for name, own in by_dataset(episodes).items():
            self._unscored[name] = 0 if any(e.is_trained for e in own) else self._unscored[name] + len(own)
            if self._unscored[name] >= _ENOUGH_OF_ONE_DATASET:
                failure = _commonest([episode.sample.failure for episode in own if episode.sample.failure])
                cause = f"its agent failed, since {failure}" if failure else "every reward gave None or a judge failed"
                raise BadSettings.everywhere(
                    f"None of the last {self._unscored[name]} responses of the data set `{name}` was scored: {cause}. "
                    f"Fix that, or give it its own `rewards`. One of them: {own[0].sample}."
                )

    def _check_some_train(self, episodes: Sequence[Episode], is_last: bool) -> None:
        unscored = [episode for episode in episodes if not episode.is_trained]
        trained = sum(e.is_trained and (e.sample.finished or not self.config.rl.mask_truncated) for e in episodes)
        causes = [episode.sample.failure for episode in episodes if episode.sample.failure]
        self._cause = _commonest(causes) or self._cause
        if not any(episode.segments for episode in episodes):
            raise _agent_failed(len(causes), len(episodes), self._cause)
        self._recent.append(Counter(all=len(episodes), unscored=len(unscored), trained=trained, failed=len(causes)))
        counts = Counter[str]()
        for iterations, earlier in enumerate(reversed(self._recent), start=1):
            counts += earlier
            if counts["all"] >= _ENOUGH_EPISODES or iterations == _ENOUGH_ITERATIONS:
                break
        else:
            if not is_last:
                return
        if counts["failed"] and 2 * counts["failed"] >= counts["unscored"] > counts["all"] / 2:
            raise _agent_failed(counts["failed"], counts["all"], self._cause)
        if unscored and 2 * counts["unscored"] > counts["all"]:
            raise BadSettings.everywhere(
                f"{counts['unscored']} of the last {counts['all']} responses were not scored, since every reward gave "
                f"None or a judge failed. Give a number for a bad response, and a reward for each data set. One of "
                f"them: {unscored[0].sample}."
            )
        if not counts["trained"]:
            raise BadSettings.everywhere(
                f"All of the last {counts['all']} responses were cut or unscored, so `rl.mask_truncated` leaves "
                "nothing to train on. Raise `sampling.max_new_tokens`, or set `rl.mask_truncated: false`."
            )

    def _check_tools(self, episodes: Sequence[Episode], is_last: bool) -> None:
        results = [result for episode in episodes if episode.sample.turns for result in episode.sample.turns.results]
        worked = {name for name, error in results if error is None}
        self._has_worked |= worked
        self._failures.update(name for name, _ in results)
        for name in worked:
            del self._failures[name]
        for name, error in dict(results).items():
            enough = _ENOUGH_CALLS_AT_THE_END if is_last and name not in self._has_worked else _ENOUGH_CALLS
            if self._failures[name] >= enough:
                raise RunError.everywhere(
                    f"The tool `{name}` failed on each of its last {self._failures[name]} calls, the latest with "
                    f"{excerpt(str(error), 300)!r}. Fix it. If it is meant to fail, have it return its message."
                )


class AgentFailures:
    """Stops an evaluation or a command whose agent fails in most rollouts."""

    def __init__(self, is_training: bool = False) -> None:
        """A run has a use for its other rollouts, so it goes on even if all of a few held-out ones fail."""
        self._least = _ENOUGH_HELD_OUT if is_training else 1
        self._rollouts, self._causes = 0, list[str]()

    def check(self, samples: Sequence[Sample]) -> None:
        is_first = not self._causes
        self._rollouts += len(samples)
        self._causes += [sample.failure for sample in samples if sample.failure]
        failed, cause = len(self._causes), _commonest(self._causes)
        if failed == self._rollouts >= self._least or 2 * failed > self._rollouts >= _ENOUGH_EPISODES:
            raise _agent_failed(failed, self._rollouts, cause)
        if failed and is_first:
            log.warning(_FAILED + " Those are not scored.", failed, self._rollouts, cause)


def _commonest(causes: Sequence[str]) -> str:
    return Counter(causes).most_common(1)[0][0] if causes else ""


def _agent_failed(failed: int, rollouts: int, cause: str) -> RunError:
    return RunError.everywhere(
        _FAILED % (failed, rollouts, cause) + " Fix it. If the policy is to blame, catch the error and return a reward."
    )


def check_most_finish(samples: Sequence[Sample], limit: int) -> None:
    """Checks the first evaluation under a default length limit: if most are truncated, the scores mean little."""
    cut = sum(sample.turns.ending == "max_new_tokens" if sample.turns else not sample.finished for sample in samples)
    if 2 * cut > len(samples):
        raise BadSettings.everywhere(
            f"{cut} of the first {len(samples)} responses were cut at {limit:,} tokens, so their scores would say "
            f"little. Set `sampling.max_new_tokens`: higher if the model needs more, or to {limit} to continue anyway."
        )
