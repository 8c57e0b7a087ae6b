"""`rlhf sweep`: Optuna proposes values for some config keys, and each trial is an ordinary run."""

import gc
import json
import logging
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

from rlhf import __version__
from rlhf.config import Config, launcher
from rlhf.config.layers import dotted
from rlhf.config.paths import Paths
from rlhf.config.secrets import leaves, without_secrets
from rlhf.config.show import public_values
from rlhf.config.space import Range, read_space
from rlhf.config.stack import ConfigSource, stack
from rlhf.config.unused import warn_of_unused_keys
from rlhf.config.validation import validate
from rlhf.errors import (
    BadSettings,
    FileError,
    InputError,
    Interrupted,
    Problems,
    RunError,
    add_to,
    explain_file_errors,
    printable,
)
from rlhf.jobs.preflight.distillation import resolve_distillation
from rlhf.jobs.preflight.early_checks import Given, check_early
from rlhf.json_lines import append_lines, read_lines
from rlhf.reporting.console import console, print_table
from rlhf.reporting.html import write_report
from rlhf.reporting.ledger import has_marker
from rlhf.reporting.run_folder import RunFolder
from rlhf.training.callbacks import Event
from rlhf.training.signals import StopRequest
from rlhf.types import Json

log = logging.getLogger(__name__)

_UNPRUNED_TRIALS = 3  # the first trials are never pruned, since they set the medians
_JOURNAL_START = '{"op_code":'


class Sweep:
    _retried: Collection[int] = ()
    _earlier_defaults: Mapping[str, Json] = {}

    def __init__(
        self,
        trainer: str,
        configs: Sequence[ConfigSource],
        overrides: Mapping[str, Json],
        config_dir: str | None,
        space: Path,
    ) -> None:
        self.trainer, self.configs, self.config_dir = trainer, configs, config_dir
        self.overrides = {**overrides, "train.resume": False}  # a sweep always resumes from its folder
        self.paths, self.space = Paths(), read_space(space)
        self.config = self._config({})
        self.folder, self._stop = RunFolder(self.paths.absolute(self.config).output_dir), StopRequest()
        problems = Problems()
        for key, values in self.space.items():
            for value in [values.low, values.high] if isinstance(values, Range) else values:
                with problems.collect():
                    self._config({key: value})
        problems.raise_any()
        first = {key: values.low if isinstance(values, Range) else values[0] for key, values in self.space.items()}
        needed = {key: value for key, value in first.items() if key.startswith(("model.name", "datasets", "rewards"))}
        needed |= {key: value for key, value in first.items() if key in ("distill.teacher", "dpo.loss")}
        resolved, config = resolve_distillation(trainer, self.paths.absolute(self._config(needed)), Given())
        warn_of_unused_keys(config, stack(configs, self.overrides, config_dir, trainer), resolved)
        corpus = check_early(resolved, config, Given()).corpus
        self.data = corpus.fingerprint + corpus.detail_fingerprint

    def run(self, trials: int) -> None:
        """Runs the trials, resuming from those that the folder already holds."""
        from rlhf.world import World

        self.world = world = World.join(self.config.train.timeout)
        try:
            with explain_file_errors(), ExitStack() as stack:
                world.on_main(lambda: self._open(stack))
                while values := world.on_main(lambda: self._ask(trials)):
                    failure = self._train(values)
                    world.on_main(lambda failure=failure: self._tell(failure))  # type: ignore[misc]
                    world.each(self._stop.poll)  # a signal in a trial's last step lets that trial finish
                world.on_main(self._write_report)
        except (RunError, KeyboardInterrupt) as error:
            error.args = (str(error).replace("; continue with --train.resume true", ""),)
            add_to(error, "Run the same command again to resume the sweep.")
            raise
        world.on_main(self._print_summary)

    def _config(self, values: Mapping[str, Json]) -> Config:
        with chdir(self.paths.directory):
            return validate(stack(self.configs, {**self.overrides, **values}, self.config_dir, self.trainer))

    def _open(self, stack: ExitStack) -> None:
        try:
            import optuna
        except ImportError:
            raise InputError("`rlhf sweep` needs Optuna (pip install 'rlhf-toolkit[sweep]').") from None
        self.optuna, journal, report = optuna, self.folder.path / "sweep.jsonl", self.folder.report
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        is_ours = not journal.exists() or _JOURNAL_START.startswith(
            journal.read_text("utf-8-sig", "replace")[: len(_JOURNAL_START)]
        )
        if not journal.exists() and (old := sorted(self.folder.path.glob("trial_*"))):
            raise InputError(f"{old[0]} is left from another sweep. Move it, or choose another --output_dir.")
        if self.folder.holds_a_run or not is_ours or (os.path.lexists(report) and not has_marker(report)):
            raise InputError(
                f"{self.folder.path} holds a run, or files that no sweep wrote. Choose another --output_dir."
            )
        stack.enter_context(self.folder.locked())
        self.journal = _Journal(journal)
        self.study = optuna.create_study(
            storage=optuna.storages.JournalStorage(self.journal),  # type: ignore[arg-type]
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            study_name="sweep",
            direction="maximize",
            load_if_exists=True,
        )
        self._check_settings()
        if self.study.user_attrs.get("data", self.data) != self.data and self._trials("COMPLETE", "PRUNED", "RUNNING"):
            raise InputError(
                f"The data has changed since the sweep in {self.folder.path} began, so scores are not comparable. "
                "Restore it, or choose another --output_dir."
            )
        self.study.set_user_attr("data", self.data)
        for trial in self._trials("RUNNING"):
            if trial.user_attrs.get("stopped") and not self._run_of(trial).path.exists():
                self.optuna.Trial(self.study, trial._trial_id).set_user_attr("outcome", "failed")
                self.study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
        if not self._trials("COMPLETE", "RUNNING"):  # the set-up may have been at fault, so failed trials are retried
            self._retried = {
                t.number for t in self._finished() if not (self._run_of(t).holds_a_run or "stopped" in t.user_attrs)
            }

    def _check_settings(self) -> None:
        """A sweep that another release began keeps that release's defaults, so that its trials are comparable."""
        space = repr({key: without_secrets(values, (*key.split("."),)) for key, values in self.space.items()})
        values = public_values(self.config) | {"output_dir": "", "overwrite": ""}
        if "settings" not in self.study.user_attrs:
            self.study.set_user_attr("settings", json.dumps([self.trainer, space, values]))
            self.study.set_user_attr("version", __version__)
        *kind, stored = json.loads(self.study.user_attrs["settings"])
        now, chosen = dict(leaves(values)), dict(leaves(self.config.model_dump(exclude_unset=True)))
        then = dict(leaves(without_secrets(stored)))
        changed = {key for key in now | then if now.get(key) != then.get(key)}
        if self.study.user_attrs.get("version") != __version__:
            self._earlier_defaults = {
                dotted(key): then[key] for key in changed - chosen.keys() if key in now and key in then
            }
            changed = {key for key in changed if key in chosen or key not in now}
        if changed or kind != [self.trainer, space]:
            raise InputError(
                f"{self.folder.path} holds a sweep of another config or space. Choose another --output_dir."
            )

    def _trials(self, *states: str) -> list[Json]:
        return [trial for trial in self.study.trials if trial.state.name in states]

    def _finished(self) -> list[Json]:
        ended = (trial for trial in self.study.trials if "outcome" in trial.user_attrs and trial.state.is_finished())
        return [trial for trial in ended if trial.number not in self._retried]

    def _run_of(self, trial: Json) -> RunFolder:
        return RunFolder(self.folder.path / trial.user_attrs["folder"])

    def _ask(self, trials: int) -> dict[str, Json] | None:
        """The next trial's overrides. An interrupted trial is resumed."""
        if (done := len(self._finished())) >= trials:
            return None
        seed = (self.config.seed + done) % 2**32  # so that a restart proposes what an uninterrupted sweep would
        self.study.sampler = self.optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, max(3, trials // 3)))
        running = self._trials("RUNNING")
        self.trial = trial = self.optuna.Trial(self.study, running[0]._trial_id) if running else self.study.ask()
        for key, values in self.space.items():
            if isinstance(values, Range) and values.is_integer:
                trial.suggest_int(key, int(values.low), int(values.high), log=values.log)
            elif isinstance(values, Range):
                trial.suggest_float(key, values.low, values.high, log=values.log)
            else:
                trial.suggest_categorical(key, range(len(values)))  # Optuna takes no lists or mappings as choices
        trial.set_user_attr("folder", trial.user_attrs.get("folder", f"trial_{done + 1:03d}"))
        self.journal.commit()
        log.info("Trial %d of %d: %s", done + 1, trials, self._flags(trial))
        return {**self._earlier_defaults, **self._values(trial), **self._in_folder(trial.user_attrs["folder"])}

    def _in_folder(self, name: str) -> dict[str, Json]:
        own = {"output_dir": os.path.join(self.config.output_dir, name), "overwrite": False, "hub.repo": None}
        return own | {"train.resume": RunFolder(self.folder.path / name).holds_a_run}

    def _values(self, trial: Json) -> dict[str, Json]:
        """The trial's values. Sampled numbers are rounded, so that their flags are short and exact."""
        return {
            key: choices.rounded(value) if isinstance(choices := self.space[key], Range) else choices[value]
            for key, value in trial.params.items()
        }

    def _flags(self, trial: Json) -> str:
        texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in self._values(trial).items()}
        return shlex.join(word for key, text in texts.items() for word in (f"--{key}", text))

    def _train(self, values: dict[str, Json]) -> str | None:
        """Returns why the trial failed, if its values are the cause. Any other failure stops the sweep."""
        from rlhf.jobs.run import checked_job, run

        gc.collect()  # the last trial's models, and its environments, which may hold a server's sessions
        try:
            config = self.paths.absolute(self._config(values))
            job = checked_job(self.trainer, config, Given(callbacks=[self._on_event], paths=self.paths))
            self._stop = job.stop
            run(job)
        except (InputError, BadSettings) as error:
            if launcher.ranks() > 1 and not error.on_all_ranks:  # the others would wait for this one
                raise
            if isinstance(error, InputError) and (values["train.resume"] or self._known_values_are_refused()):
                raise RunError.everywhere(f"Values that passed the checks before are now refused. {error}") from None
            return str(error)
        except RunError as error:
            if self.world.is_main and not isinstance(error, FileError | Interrupted):
                self.trial.set_user_attr("stopped", True)
                self.journal.commit()
                add_to(error, f"If the trial's values are the cause, delete {values['output_dir']} to give it up.")
            raise
        return None

    def _known_values_are_refused(self) -> bool:
        """Whether a finished trial's values now fail too. If so, something else changed, such as a reward server."""
        from rlhf.jobs.run import checked_job

        if known := self.world.on_main(
            lambda: [{**self._earlier_defaults, **self._values(t)} for t in self._trials("COMPLETE")]
        ):
            values = known[-1] | self._in_folder("control")  # the checks write nothing there
            try:
                checked_job(self.trainer, self.paths.absolute(self._config(values)))
            except InputError:
                return True
        return False

    def _on_event(self, event: Event) -> None:
        if event.score is not None and event.step:  # at step 0 all trials score the same
            step = event.step if event.iteration is None else event.iteration
            if step not in self.study.trials[self.trial.number].intermediate_values:  # a resume repeats some
                self.trial.report(event.score, step)
            if not event.is_last and self.trial.should_prune():
                self.trial.set_user_attr("pruned", True)
                event.stop()
            with suppress(OSError):  # the next commit has these lines too
                self.journal.commit()

    def _tell(self, failure: str | None) -> None:
        states, trial, score = self.optuna.trial.TrialState, self.trial, None
        if not failure:
            from rlhf.training.checkpoints.snapshots import unscored_advice
            from rlhf.training.checkpoints.store import Checkpoints

            saved, config = Checkpoints(self._run_of(trial).checkpoints), self._config(self._values(trial))
            exported = (newest := saved.newest()) and saved.to_export(newest, config.train.export)
            if not exported or (score := exported.eval_score) is None:
                raise InputError(f"A sweep compares evaluations, but {unscored_advice(self.config.train)}")
        pruned = trial.user_attrs.get("pruned")
        trial.set_user_attr("outcome", "failed" if failure else "pruned" if pruned else "finished")
        if failure:
            log.warning("The trial failed: %s", failure)
        if failure or pruned:
            self.study.tell(trial, state=states.FAIL if failure else states.PRUNED)
        else:
            self.study.tell(trial, score)
        self.journal.commit()
        self._write_report()

    def _write_report(self) -> None:
        runs = [self._run_of(each) for each in self._finished()]
        if runs := [run for run in runs if run.metrics.is_file()]:
            write_report(runs, self.folder.report, with_rollouts=False)

    def _print_summary(self) -> None:
        rows = [
            [t.user_attrs["folder"], self._flags(t), t.user_attrs["outcome"], "" if t.value is None else t.value]
            for t in self._finished()
        ]
        print_table("Trials", ["", "values", "outcome", "score"], rows)
        if not self._trials("COMPLETE"):
            raise RunError("No trial finished. The warnings above say why; fix that, or narrow the space.")
        best = self.study.best_trial
        place = self.folder.path / best.user_attrs["folder"]
        console.print(
            printable(f"The best is {place}: {self._flags(best)}\nThe report is in {self.folder.report}"),
            soft_wrap=True,
        )


class _Journal:
    """A journal backend for Optuna, whose own fails on a truncated line and leaves a stale lock after a kill."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, read_lines(path)
        self._written = len(self.rows)

    def read_logs(self, start: int) -> list[dict[str, Json]]:
        return self.rows[start:]

    def append_logs(self, rows: list[dict[str, Json]]) -> None:
        self.rows += json.loads(json.dumps(rows))

    def commit(self) -> None:
        """Appends all new rows or none, so that a trial's start or end is never partly recorded."""
        append_lines(self.path, self.rows[self._written :])
        self._written = len(self.rows)
