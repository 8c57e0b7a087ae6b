"""`rlhf sweep`: Optuna proposes values for some config keys, and each trial is an ordinary run."""

import json
import logging
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from rlhf.api import train
from rlhf.config import Config, launcher
from rlhf.config.show import public_values
from rlhf.config.space import Range, read_space
from rlhf.config.stack import ConfigSource, stack
from rlhf.config.validation import validate
from rlhf.errors import InputError, Interrupted, Problems, RunError, printable
from rlhf.jobs.early_checks import Given, check_early
from rlhf.reporting.console import console, print_table
from rlhf.reporting.html import write_report
from rlhf.reporting.run_folder import RunFolder
from rlhf.reporting.signatures import is_signed
from rlhf.training.callbacks import Event
from rlhf.types import Json

log = logging.getLogger(__name__)

_UNPRUNED_TRIALS = 3  # which give the first medians
_JOURNAL_START = '{"op_code":'


class Sweep:
    _void: Collection[int] = ()

    def __init__(
        self,
        trainer: str,
        configs: Sequence[ConfigSource],
        overrides: Mapping[str, Json],
        config_dir: str | None,
        space: Path,
    ) -> None:
        self.trainer, self.configs, self.config_dir = trainer, configs, config_dir
        self.overrides = {**overrides, "train.resume": False}  # a sweep always goes on from what its folder holds
        self.space, self.config = read_space(space), self._config({})
        self.folder = RunFolder(self.config.output_dir)
        self.journal = self.folder.path / "sweep.jsonl"
        problems = Problems()
        for key, values in self.space.items():
            for value in [values.low, values.high] if isinstance(values, Range) else values:
                with problems.collect():
                    self._config({key: value})
        problems.raise_any()
        first = {key: values.low if isinstance(values, Range) else values[0] for key, values in self.space.items()}
        needed = {key: value for key, value in first.items() if key.startswith(("model.name", "datasets", "rewards"))}
        corpus = check_early(trainer, self._config(needed), Given()).corpus
        self.data = corpus.fingerprint + corpus.detail_fingerprint

    def run(self, trials: int) -> None:
        """Goes on from the trials that the folder holds."""
        from rlhf.world import World

        world = World.join(self.config.train.timeout)
        with ExitStack() as stack:
            world.on_main(lambda: self._open(stack))
            while proposal := world.on_main(lambda: self._ask(trials)):
                failure = self._train(*proposal)
                world.on_main(lambda failure=failure: self._tell(failure))  # type: ignore[misc]
            world.on_main(self._conclude)

    def _config(self, values: Mapping[str, Json]) -> Config:
        return validate(stack(self.configs, {**self.overrides, **values}, self.config_dir, self.trainer))

    def _open(self, stack: ExitStack) -> None:
        try:
            import optuna
            from optuna.storages.journal import JournalFileBackend
        except ImportError:
            raise InputError("`rlhf sweep` needs Optuna (pip install 'rlhf-toolkit[sweep]').") from None
        self.optuna, journal, report = optuna, self.journal, self.folder.report
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        is_ours = not journal.exists() or _JOURNAL_START.startswith(
            journal.read_text(errors="replace")[: len(_JOURNAL_START)]
        )
        if not journal.exists() and (old := sorted(self.folder.path.glob("trial_*"))):
            raise InputError(f"{old[0]} is left from another sweep. Move it, or choose another --output_dir.")
        if self.folder.holds_a_run or not is_ours or (os.path.lexists(report) and not is_signed(report)):
            raise InputError(
                f"{self.folder.path} holds a run, or files that no sweep wrote. Choose another --output_dir."
            )
        stack.enter_context(self.folder.locked())
        backend = JournalFileBackend(str(journal), _NoLock())  # type: ignore[arg-type]
        self.study = optuna.create_study(
            storage=optuna.storages.JournalStorage(backend),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            study_name="sweep",
            direction="maximize",
            load_if_exists=True,
        )
        settings = json.dumps(
            [self.trainer, repr(self.space), public_values(self.config) | {"output_dir": "", "overwrite": ""}]
        )
        if self.study.user_attrs.get("settings", settings) != settings:
            raise InputError(
                f"{self.folder.path} holds a sweep of another config or space. Choose another --output_dir."
            )
        if self.study.user_attrs.get("data", self.data) != self.data and self._trials("COMPLETE", "PRUNED", "RUNNING"):
            raise InputError(
                f"The data has changed since the sweep in {self.folder.path} began, so scores would not compare. "
                "Restore it, or choose another --output_dir."
            )
        self.study.set_user_attr("settings", settings)
        self.study.set_user_attr("data", self.data)
        if not self._trials("COMPLETE", "RUNNING"):  # the fault may have been in the set-up, so they are tried again
            self._void = {trial.number for trial in self._finished() if not self._run_of(trial).holds_a_run}
        for trial in self._trials("RUNNING"):  # its process ended early, so it goes on as a new trial in its old folder
            self.study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
            if "folder" in trial.user_attrs:
                self.study.enqueue_trial(trial.params, {"folder": trial.user_attrs["folder"]})

    def _trials(self, *states: str) -> list[Json]:
        return [trial for trial in self.study.trials if trial.state.name in states]

    def _finished(self) -> list[Json]:
        ended = (trial for trial in self.study.trials if "outcome" in trial.user_attrs and trial.state.is_finished())
        return [trial for trial in ended if trial.number not in self._void]

    def _run_of(self, trial: Json) -> RunFolder:
        return RunFolder(self.folder.path / trial.user_attrs["folder"])

    def _ask(self, trials: int) -> tuple[Path, dict[str, Json]] | None:
        if (done := len(self._finished())) >= trials:
            return None
        seed = (self.config.seed + done) % 2**32  # so that a restart proposes what an unbroken sweep would
        self.study.sampler = self.optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, max(3, trials // 3)))
        self.trial = trial = self.study.ask()
        for key, values in self.space.items():
            if isinstance(values, Range) and values.whole:
                trial.suggest_int(key, int(values.low), int(values.high), log=values.log)
            elif isinstance(values, Range):
                trial.suggest_float(key, values.low, values.high, log=values.log)
            else:
                trial.suggest_categorical(key, range(len(values)))  # Optuna takes no lists or mappings as choices
        trial.set_user_attr("folder", trial.user_attrs.get("folder", f"trial_{done + 1:03d}"))
        self._pruned = False
        log.info("Trial %d of %d: %s", done + 1, trials, self._flags(trial))
        return self.folder.path / trial.user_attrs["folder"], self._values(trial)

    def _values(self, trial: Json) -> dict[str, Json]:
        """With a drawn number rounded, so that its flag is short and exact."""
        return {
            key: choices.rounded(value) if isinstance(choices := self.space[key], Range) else choices[value]
            for key, value in trial.params.items()
        }

    def _flags(self, trial: Json) -> str:
        texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in self._values(trial).items()}
        return shlex.join(word for key, text in texts.items() for word in (f"--{key}", text))

    def _train(self, folder: Path, values: dict[str, Json]) -> str | None:
        """Returns why the trial failed, if that may be the fault of its values."""
        own = {"output_dir": str(folder), "overwrite": False, "hub.repo": None}
        own |= {"train.resume": True} if RunFolder(folder).holds_a_run else {}
        try:
            self._config(values)
        except InputError as error:
            return str(error)
        try:
            overrides = {**self.overrides, **values, **own}
            train(
                self.configs,
                trainer=self.trainer,
                overrides=overrides,
                config_dir=self.config_dir,
                callbacks=self._note,
            )
        except Interrupted:
            raise
        except (InputError, RunError) as error:
            if launcher.ranks() > 1 and not error.on_all_ranks:  # the others would wait for this one
                raise
            return str(error)
        return None

    def _note(self, event: Event) -> None:
        if event.score is not None and event.step:  # at the start all are alike
            self.trial.report(event.score, event.step if event.iteration is None else event.iteration)
            self._pruned = not event.is_last and self.trial.should_prune()
        if self._pruned:
            event.stop()

    def _tell(self, failure: str | None) -> None:
        states, trial, score = self.optuna.trial.TrialState, self.trial, None
        if not failure:
            from rlhf.training.checkpoints.store import Checkpoints

            saved, setting = (
                Checkpoints(self._run_of(trial).checkpoints),
                self._config(self._values(trial)).train.export,
            )
            exported = (newest := saved.newest()) and saved.to_export(newest, setting)
            score = exported.eval_score if exported else None
        if not failure and score is None:
            from rlhf.training.checkpoints.snapshots import unscored_advice

            raise InputError(f"A sweep compares evaluations, but {unscored_advice(self.config.train)}")
        trial.set_user_attr("outcome", "failed" if failure else "pruned" if self._pruned else "finished")
        if failure:
            log.warning("The trial failed: %s", failure)
        if failure or self._pruned:
            self.study.tell(trial, state=states.FAIL if failure else states.PRUNED)
        else:
            self.study.tell(trial, score)
        runs = [self._run_of(each) for each in self._finished()]
        if runs := [run for run in runs if run.metrics.is_file()]:
            write_report(runs, self.folder.report, with_rollouts=False)

    def _conclude(self) -> None:
        trials = self._finished()
        rows = [
            [t.user_attrs["folder"], self._flags(t), t.user_attrs["outcome"], "" if t.value is None else t.value]
            for t in trials
        ]
        print_table("Trials", ["", "values", "outcome", "score"], rows)
        if not self._trials("COMPLETE"):
            raise RunError("No trial finished. The warnings above say why; mend that, or narrow the space.")
        best = self.study.best_trial
        place = self.folder.path / best.user_attrs["folder"]
        console.print(
            printable(f"The best is {place}: {self._flags(best)}\nThe report is in {self.folder.report}"),
            soft_wrap=True,
        )


class _NoLock:
    """The folder's own lock ends with its process, while Optuna's would outlive a kill."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass
