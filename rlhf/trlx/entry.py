"""`trlx.train`, on top of `rlhf.train`."""

import dataclasses
import enum
import itertools
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from rlhf import api
from rlhf.errors import InputError
from rlhf.files import read_start, replacing, saved_files
from rlhf.models.io.descriptions import describe
from rlhf.reporting.console import is_main_process, set_up_logging
from rlhf.reporting.run_folder import RunFolder
from rlhf.trlx.data.configs import TRLConfig
from rlhf.trlx.data.default_configs import default_ppo_config, default_sft_config
from rlhf.types import Json, Message, Record

log = logging.getLogger(__name__)


class Trainer:
    """The result of `train`. `model` is a plain `transformers` model."""

    def __init__(self, result: api.Result, config: TRLConfig) -> None:
        self.result, self.config = result, config

    @property
    def model(self) -> PreTrainedModel:
        return self.result.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        tokenizer = self.result.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = self.config.tokenizer.padding_side
        return tokenizer

    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Json) -> Tensor:
        options = {"pad_token_id": self.tokenizer.pad_token_id, **self.config.method.gen_kwargs, **kwargs}
        mask = None if attention_mask is None else attention_mask.to(self.model.device)
        return self.model.generate(input_ids=input_ids.to(self.model.device), attention_mask=mask, **options)

    def save_pretrained(self, directory: str | Path | None = None) -> None:
        """Like transformers', it replaces a model that is there. A README that we did not write is kept."""
        source, target = RunFolder(self.result.run_dir).model, Path(directory or self.result.run_dir / "hf_model")
        if not is_main_process() or target.resolve() == source.resolve():
            return
        readme = target / "README.md"
        if keeps_readme := readme.exists() and "\nTrained with rlhf-toolkit " not in read_start(readme):
            log.warning("%s is kept, since it is not a model card of ours. The card is in %s.", readme, source)
        with ExitStack() as stack:  # so no file is replaced until all are copied
            for path in (path for path in source.rglob("*") if path.is_file()):
                if (copy := target / path.relative_to(source)) != readme or not keeps_readme:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, stack.enter_context(replacing(copy)))
        if stale := [path.name for path in saved_files(target) if not (source / path.relative_to(target)).exists()]:
            log.warning("%s also holds %s of another model, which may change what loads.", target, ", ".join(stale))


def train(
    model_path: str | Path | PreTrainedConfig | None = None,
    reward_fn: Callable[..., Json] | bool | None = None,
    dataset: object = None,
    samples: Iterable[str | Sequence[str]] | None = None,
    rewards: object = None,
    prompts: Iterable[str | Mapping[str, Json]] | None = None,
    eval_prompts: Iterable[str | Mapping[str, Json]] | None = None,
    metric_fn: Callable[..., Json] | None = None,
    config: TRLConfig | None = None,
    stop_sequences: Sequence[str] | None = (),
) -> Trainer:
    """PPO if there is a `reward_fn`, and SFT on `samples` if there is none."""
    set_up_logging()
    if rewards is not None or dataset is not None:
        raise InputError("`rewards` and `dataset` ask for ILQL, which is not supported. Pass a `reward_fn` for PPO.")
    if not reward_fn and samples is None:
        raise InputError("Pass `reward_fn` for PPO, or `samples` for SFT.")
    config = config or (default_ppo_config() if reward_fn else default_sft_config())
    values = config.to_dict()
    model, settings = values["model"], values["train"]
    model["model_path"], model["peft_config"] = model_path or model["model_path"], _peft_values(model["peft_config"])
    settings["checkpoint_dir"] = _free_folder(str(settings["checkpoint_dir"]), settings["resume_from_checkpoint"])
    evaluated = None if eval_prompts is None else list(eval_prompts)
    native = {"sampling.stop": list(stop_sequences or []), "train.eval_size": len(evaluated or []) or None}
    # trlx calls the function on rank 0 alone, and ends each finished output with EOS.
    reward = {
        "function": reward_fn if callable(reward_fn) else "rank_0:reward_fn",
        "run_on": "main",
        "append_eos": True,
    }
    with tempfile.TemporaryDirectory() as scratch:
        if hasattr(model["model_path"], "model_type"):
            model["model_path"].save_pretrained(scratch)
            model["model_path"], native["model.random_init"] = scratch, True
        model["model_path"] = str(model["model_path"])
        description = describe(model["model_path"], values["tokenizer"]["tokenizer_path"])
        # To trlx `seq_length` is only an upper limit, and scripts leave it above a small model's context.
        if description.context and description.context < settings["seq_length"]:
            log.warning("`seq_length` is lowered to the model's %d positions.", description.context)
            settings["seq_length"] = description.context
        if prompts is None:
            prompts = [description.tokenizer.bos_token or description.tokenizer.eos_token]
        result = api.train(
            values,
            trainer="rl" if reward_fn else "sft",
            overrides=native,
            prompts=map(_prompt_row, prompts) if reward_fn else map(_sft_row, samples or ()),
            eval_prompts=map(_prompt_row, evaluated or []),
            rewards=[reward] if reward_fn else None,
            metric_fn=metric_fn if callable(metric_fn) else None,
        )
    return Trainer(result, config)


def _prompt_row(prompt: str | Mapping[str, Json]) -> Record:
    """To trlx every key but `prompt` is only a column, whatever layout its name suggests."""
    columns = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    if not isinstance(text := columns.pop("prompt", None), str):
        raise InputError(f"Each prompt should be a string, or a dict with a `prompt` string, not {prompt!r}.")
    return Record([{"role": "user", "content": text}], columns=columns, plain=True)


def _sft_row(sample: str | Sequence[str]) -> str | list[Message]:
    """A text, or a dialogue as a list that alternates prompts and outputs."""
    if isinstance(sample, str):
        return sample
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), sample)]


def _peft_values(config: Json) -> Json:
    """A peft config as a mapping of what differs from its defaults."""
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        return config
    defaults = vars(type(config)())
    changed = {key: value for key, value in vars(config).items() if key == "peft_type" or value != defaults.get(key)}
    return {
        key: sorted(value) if isinstance(value, set) else value.value if isinstance(value, enum.Enum) else value
        for key, value in changed.items()
    }


def _free_folder(name: str, resume: str | None) -> str:
    """Picks an unused name, since trlx scripts reuse one folder and an earlier run must not be lost."""
    if resume and Path(resume).resolve().is_relative_to(Path(name).resolve()):
        return name
    candidates = itertools.chain([name], (f"{name.rstrip('/')}-{number}" for number in itertools.count(2)))
    free = next(path for path in candidates if not (RunFolder(path).holds_a_run or RunFolder(path).obstacles))
    if free != name:
        log.warning("%s holds an earlier run or files in its way, so this one goes to %s.", name, free)
    return free
