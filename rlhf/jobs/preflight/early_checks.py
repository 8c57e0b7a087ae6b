"""The checks that take a second or two, and so run before the slow import of PyTorch and transformers."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from reward_models.functions import FunctionScorer, import_function
from rlhf.algorithms.rl.objective_functions import advantage_function, loss_function
from rlhf.config import launcher
from rlhf.config.datasets import GIVEN_DATA, GIVEN_EVAL_DATA
from rlhf.config.paths import Paths
from rlhf.config.rewards import reward_names
from rlhf.config.rewards.function import FunctionReward
from rlhf.config.schema import GIVEN, Config, Dataset
from rlhf.config.trainers import TRAINERS
from rlhf.data.corpus import Corpus, Source
from rlhf.data.parsing.records import RULES
from rlhf.data.readers.sources import HUB_ID
from rlhf.errors import InputError, Problems, suggest
from rlhf.jobs.tasks import Tasks
from rlhf.models.io.checkpoint import Checkpoint, Damaged, checkpoints_in
from rlhf.reporting.console import is_main_process
from rlhf.reporting.run_folder import RunFolder
from rlhf.rollout.agents.kinds import import_agent
from rlhf.rollout.environment_pool import too_many_environments
from rlhf.rollout.environments import import_own_code
from rlhf.training.callbacks import Callback
from rlhf.types import Json

if TYPE_CHECKING:
    from rlhf.models.io.in_memory import InMemory


@dataclass
class Given:
    """What a Python caller passes beside the config."""

    data: Iterable[Json] | None = None
    eval_data: Iterable[Json] | None = None
    functions: Mapping[str, Callable[..., Json]] = field(default_factory=dict)
    metric_fn: Callable[..., Json] | None = None
    callbacks: Sequence[Callback] = ()
    in_memory: "InMemory | None" = None
    eval_may_overlap: bool = False  # rows of `eval_data` that are in `data` too are trained on, as in trlx
    paths: Paths = field(default_factory=Paths)  # remembers the config's paths as they were typed


@dataclass
class RunData:
    """What the checks have read, so that the job need not read it again."""

    corpus: Corpus
    pretraining: Corpus | None


def check_early(trainer: str, config: Config, given: Given, rules: int | None = None) -> RunData:
    """Each rank runs these checks by itself, before it joins the process group."""
    problems, corpus, pretraining, rules = Problems(), None, None, rules or _data_rules(config)
    if TRAINERS[trainer].samples:
        _check_reward_uses(config, problems)
    if not config.model.name:
        problems.add("No model is set. Give `--model.name`, a folder or a Hub id.")
    _check_model_folders(trainer, config, given, problems)
    if is_main_process():
        with problems.collect():
            RunFolder(config.output_dir).check_writable()
    with problems.collect():
        if not (sources := data_sources(trainer, config, given, rules)):
            raise InputError("No data is set. Give `--datasets.0.path`: a file, a folder or a Hub id.")
        corpus = Corpus(sources, TRAINERS[trainer].purpose(config), rules)
    if TRAINERS[trainer].samples and (specs := config.rl.ptx.datasets):
        with problems.collect():
            pretraining = Corpus([Source(spec.model_copy(update={"use": "train"})) for spec in specs], "sft", rules)
    if TRAINERS[trainer].samples and corpus:
        Tasks(config, corpus).check_names(problems)
    # Importing a user's file may put a model on the current GPU, which until the ranks join is the first rank's.
    if TRAINERS[trainer].samples and os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        _check_own_code(config, given, corpus, problems)
    problems.raise_any()
    assert corpus
    return RunData(corpus, pretraining)


def data_sources(trainer: str, config: Config, given: Given, rules: int) -> list[Source]:
    sources = [Source(spec) for spec in config.datasets if given.data is None or spec.use == "eval"]
    if given.data is not None:
        spec = Dataset(path=GIVEN_DATA, use="both" if given.eval_data is None else "train")
        sources.append(Source(spec, given.data))
    # With a `metric_fn`, SFT's evaluation rows are prompts to sample from, not text to score.
    if given.eval_data and not (given.metric_fn and not TRAINERS[trainer].samples):
        overlaps = given.eval_may_overlap or rules == 1
        sources.append(Source(Dataset(path=GIVEN_EVAL_DATA, use="eval"), given.eval_data, overlaps))
    return sources


def _data_rules(config: Config) -> int:
    """Returns the version of the data rules: that of the resumed run, if this host can see it."""
    return checkpoint.data_rules if (checkpoint := resumed_checkpoint(config)) else RULES


def resumed_checkpoint(config: Config) -> Checkpoint | None:
    if resume := config.train.resume:
        folder = RunFolder(config.output_dir if resume is True else resume)
        for path in (folder.path, *checkpoints_in(folder.checkpoints)):
            with suppress(Damaged):
                return Checkpoint.open(path)
    return None


def _check_reward_uses(config: Config, problems: Problems) -> None:
    has_other_signal = config.own_rewards or config.has_teacher
    if not config.rewards and not has_other_signal:
        problems.add("No reward is set. Give `--rewards.0.function file.py:name` or `--rewards.0.model NAME`.")
    elif not config.trained_rewards and not has_other_signal:
        problems.add("Every reward has `use: eval`, so none is left to train on. Add one, or remove that key.")
    names = reward_names(config.rewards) + config.own_rewards
    if config.train.best_by and config.train.best_by not in names:
        problems.add(
            f"`train.best_by`: there is no reward `{config.train.best_by}`. {suggest(config.train.best_by, names)}"
        )


def _check_model_folders(trainer: str, config: Config, given: Given, problems: Problems) -> None:
    is_taught = "distill" in TRAINERS[trainer].settings or (TRAINERS[trainer].samples and config.has_teacher)
    teacher = config.distill.teacher if is_taught and not config.distill.is_served else None
    names = [config.model.name, config.model.tokenizer, teacher]
    if TRAINERS[trainer].samples:
        rewards = [spec for spec in config.rewards if is_main_process() or not spec.runs_on_main]
        names += [config.rl.critic, *(name for spec in rewards for name in spec.model_names)]
    template = Path(config.model.chat_template or ".").expanduser()
    if template.suffix.lower() in (".jinja", ".jinja2", ".j2", ".json", ".txt") and not template.exists():
        problems.add(f"`model.chat_template`: there is no file {template}. Give one, or a model's name.")
    for name in filter(None, names):
        if name.startswith(GIVEN):
            if not given.in_memory or name not in given.in_memory.overrides.values():
                problems.add(
                    f"`{name}` refers to an object that was passed to `rlhf.train`. Pass it again from Python, or "
                    "give a folder or a Hub id in its place."
                )
        elif not re.fullmatch(HUB_ID, name) and not Path(os.path.expanduser(name)).exists():
            problems.add(f"The model `{name}` was not found: there is no such folder. Give one, or a Hub id.")


def _check_own_code(config: Config, given: Given, corpus: Corpus | None, problems: Problems) -> None:
    with problems.collect():
        advantage_function(config.rl), loss_function(config.rl)
    tasks, read = Tasks(config, corpus), set[str | None]()  # the data sets whose environments a reward reads
    for spec, (name, scope) in zip(config.rewards, tasks.scopes.items(), strict=True):
        if isinstance(spec, FunctionReward) and (is_main_process() or not spec.runs_on_main):
            with problems.collect():
                function = import_function(spec.function, given.functions)
                if corpus:
                    environments = scope.has_environment and not spec.runs_on_main
                    scorer = partial(FunctionScorer, name, function, None, args=spec.args, environments=environments)
                    if "environments" in scorer(scope.columns).wanted:
                        read |= {each.name for each in tasks.specs} if scope.datasets is None else scope.datasets
                    for dataset in (each for each in tasks.specs if name in (each.rewards or ())):
                        _check_columns(scorer, dataset, tasks)
    for setup in tasks.setups if corpus else ():
        with problems.collect():
            is_read = any(spec.name in read for spec in setup.datasets)
            gives_rewards = _check_setup(setup, tasks.columns(setup.datasets), given, is_read)
            if config.trained_rewards or config.own_rewards:  # if not, that has been said
                tasks.check_scored(setup, gives_rewards, problems)


def _check_columns(scorer: Callable[[set[str]], FunctionScorer], dataset: Dataset, tasks: Tasks) -> None:
    """A data set that names a reward must have the columns itself."""
    try:
        scorer(tasks.columns([dataset]))
    except InputError as error:
        raise InputError(f"The data set `{dataset.name}`: {error}") from None


def _check_setup(config: Config, columns: set[str], given: Given, is_read: bool) -> bool:
    """Checks one setup's tools, environment or agent, and returns whether it gives rewards."""
    if config.agent:
        import_agent(config, columns, given.functions)
        return True
    _, environment = import_own_code(config, columns, given.functions)
    if not environment:
        return False
    if not (environment.gives_rewards or config.trained_rewards or config.has_teacher):
        raise InputError(f"No reward is set. Give `{environment.name}` a `get_reward`, or list `rewards`.")
    at_once = math.ceil(config.rl.rollouts / launcher.ranks()) * (1 + config.rl.staleness)
    if not environment.steps and is_read and at_once > config.sampling.max_environments:
        raise InputError(too_many_environments(at_once, config.sampling))
    return environment.gives_rewards
