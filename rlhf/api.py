"""`rlhf.train`, for scripts and notebooks."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf.config import Config, launcher
from rlhf.config.dialects import trlx
from rlhf.config.lora import lora_from_peft
from rlhf.config.stack import ConfigSource, stack
from rlhf.config.trainers import TRAINERS
from rlhf.config.unused import warn_of_unused_keys
from rlhf.config.validation import validate
from rlhf.errors import InputError, RunError, suggest
from rlhf.jobs.preflight.distillation import resolve_distillation
from rlhf.jobs.preflight.early_checks import Given, check_early
from rlhf.json_lines import read_lines
from rlhf.reporting.console import set_up_logging
from rlhf.reporting.run_folder import RunFolder
from rlhf.training.callbacks import Callback, Event, checked_callbacks
from rlhf.types import Json, Metrics

if TYPE_CHECKING:
    from peft import LoraConfig
    from torch import nn
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

log = logging.getLogger(__name__)

__all__ = ["Event", "InputError", "Result", "RunError", "train"]

RewardSource = Callable[..., Json] | Mapping[str, Json]


@dataclass
class Result:
    """A finished run. The model loads from its folder on first use, as plain `transformers` would load it."""

    run_dir: Path
    config: Config
    trainer: str

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        from rlhf.models.io.descriptions import describe

        return describe(str(RunFolder(self.run_dir).model)).tokenizer

    @cached_property
    def model(self) -> "PreTrainedModel":
        from rlhf.models.io.descriptions import describe
        from rlhf.models.io.loading import load_classifier, load_language_model

        is_classifier = TRAINERS[self.trainer].trains_classifier
        load = load_classifier if is_classifier else load_language_model
        model = load(describe(str(RunFolder(self.run_dir).model)), "auto")
        vars(model).pop("tower", None)  # only a run uses it
        if not is_classifier and model.generation_config.stop_strings:  # transformers needs the tokenizer for them
            model.generate = partial(model.generate, tokenizer=self.tokenizer)
        return model

    @property
    def metrics(self) -> list[Metrics]:
        return read_lines(RunFolder(self.run_dir).metrics)


def train(
    configs: ConfigSource | Sequence[ConfigSource] = (),
    *,
    trainer: str = "rl",
    overrides: Mapping[str, Json] | None = None,
    config_dir: str | Path | None = None,
    prompts: Iterable[Json] | None = None,
    eval_prompts: Iterable[Json] | None = None,
    rewards: RewardSource | Sequence[RewardSource] | None = None,
    metric_fn: Callable[..., Mapping[str, Json]] | None = None,
    model: "nn.Module | None" = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    tools: Sequence[Callable[..., object]] | None = None,
    environment: type | None = None,
    agent: Callable[..., object] | None = None,
    peft_config: "LoraConfig | None" = None,
) -> Result:
    """Runs a trainer, as the command of that name would. Raises `InputError` or `RunError`.

    Args:
        configs: preset names, files or mappings. Later ones win.
        overrides: values by dotted key, as in `{"rl.iterations": 10}`.
        prompts: rows in any known layout, or a `datasets.Dataset`. They replace the config's training data.
        eval_prompts: rows to evaluate on, which are kept out of training. Without them, a twentieth is held out.
        rewards: functions, or mappings as in the config, where `function` may be a function. They replace the config's.
        metric_fn: takes a reward's arguments, and returns `{name: numbers}` at each evaluation.
        model: a loaded transformers or peft model, in place of `model.name`. A copy trains; this one is not changed.
        tokenizer: a loaded tokenizer, in place of the model's own. It is not changed either.
        callbacks: functions that take an `Event` after each iteration or step, and may log metrics or stop the run.
        tools, environment: functions that the policy may call, and a class that it acts in, in place of the config's.
        agent: a function that runs one rollout through an OpenAI client, in place of the config's.
        peft_config: a peft `LoraConfig`, which sets `model.lora`.
    """
    set_up_logging()
    prompts, eval_prompts = _rows(prompts, "prompts"), _rows(eval_prompts, "eval_prompts")
    if eval_prompts is not None and not hasattr(eval_prompts, "features"):
        eval_prompts = list(eval_prompts)
    functions: dict[str, Callable[..., Json]] = {}
    values = dict(overrides or {})
    if rewards is not None:
        listed = rewards if isinstance(rewards, Sequence) and not isinstance(rewards, str) else [rewards]
        values = {"rewards": [_reward_spec(reward, functions) for reward in listed]} | values
    if tools is not None:
        values = {"tools": [_placeholder(tool, functions) for tool in tools]} | values
    if environment is not None:
        values = {"environment": _placeholder(environment, functions)} | values
    if agent is not None:
        values = {"agent": _placeholder(agent, functions)} | values
    if peft_config is not None:
        values = lora_from_peft(peft_config) | values
    in_memory = None
    if model is not None or tokenizer is not None:
        from rlhf.models.io.in_memory import InMemory

        in_memory = InMemory(model, tokenizer)
        values |= in_memory.overrides
    sources = [configs] if isinstance(configs, str | Path | Mapping | Config) else configs
    config = validate(merged := stack(sources, values, config_dir, trainer))
    if trainer not in TRAINERS:
        raise InputError(f"There is no trainer `{trainer}`. {suggest(trainer, TRAINERS)}")
    given = Given(prompts, eval_prompts, functions, metric_fn, checked_callbacks(callbacks), in_memory)
    trainer, config = resolve_distillation(trainer, given.paths.absolute(config), given)
    if metric_fn and not TRAINERS[trainer].takes_metric_fn:
        raise InputError(f"`metric_fn` scores sampled text, and the trainer `{trainer}` samples none. Remove it.")
    warn_of_unused_keys(config, merged, trainer, samples=bool(metric_fn))
    if in_memory:
        in_memory.check(config)
    given.eval_may_overlap = any(isinstance(source, Mapping) and trlx.recognises(dict(source)) for source in sources)
    # If PyTorch is already imported, checking early saves no time. Checking together gives all ranks the same error.
    data = None if launcher.ranks() > 1 and "torch" in sys.modules else check_early(trainer, config, given)
    from rlhf.jobs.run import checked_job, run

    job = checked_job(trainer, config, given, data)
    return Result(run(job).path, job.stored_config, trainer)


def _rows(rows: Json, name: str) -> Iterable[Json] | None:
    if hasattr(rows, "itertuples"):  # iterating a DataFrame would give its column names
        return rows.to_dict("records")
    if datasets := sys.modules.get("datasets"):  # slow to import, and already loaded if `rows` came from it
        if isinstance(rows, datasets.DatasetDict | datasets.IterableDatasetDict):
            raise InputError(
                f"`{name}` holds the splits {list(rows)}. Pass one of them, as in "
                '`prompts=data["train"], eval_prompts=data["test"]`.'
            )
        if isinstance(rows, datasets.IterableDataset):
            log.warning("`%s` is a stream, which is read to its end before training. `.take(N)` shortens it.", name)
        if isinstance(rows, datasets.Dataset | datasets.IterableDataset):
            return rows.with_format(None)  # plain values, not tensors
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable | None):
        raise InputError(f"`{name}` should be a list of rows. Name a file under `datasets` in the config.")
    return rows


def _reward_spec(reward: RewardSource, functions: dict[str, Callable[..., Json]]) -> dict[str, Json]:
    spec: dict[str, Json] = dict(reward) if isinstance(reward, Mapping) else {"function": reward}
    if hasattr(classifier := spec.get("function") or spec.get("model"), "save_pretrained"):
        raise InputError(
            f"A reward cannot be a loaded {type(classifier).__name__}. Name its folder or Hub id, as in "
            '`rewards={"model": "path/to/it"}`, or pass a function of `outputs` that calls it.'
        )
    return spec | ({"function": _placeholder(spec["function"], functions)} if "function" in spec else {})


def _placeholder(function: Json, functions: dict[str, Callable[..., Json]]) -> Json:
    """A config cannot hold a function, so this registers it in `functions` and returns a placeholder name."""
    if not callable(function):
        return function
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    functions[reference := f"given_in_python_{len(functions)}:{name}"] = function
    return reference
