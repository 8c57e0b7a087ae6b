"""The checks. Each returns a short description of its result, or raises."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlhf.api import Result, train
from rlhf.backends.base import Backend
from rlhf.config import load_config
from rlhf.errors import RunError
from rlhf.jobs.preflight.path_check import Probe, verdicts
from rlhf.jobs.trainee import Trainee
from rlhf.models.io.descriptions import describe
from rlhf.models.layers.quantization import can_quantize
from rlhf.models.weights.precision import TOLERANCE, Precision
from rlhf.reporting.run_folder import RunFolder
from rlhf.types import Json
from rlhf.world import World

Check = Callable[[], str]

FAMILIES: dict[str, dict[str, int]] = {"llama": {"num_key_value_heads": 1}, "gpt_neox": {}}
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
_PROMPTS = [f"Count to {number}:" + " and on" * (number % 3) for number in range(24)]
_ROWS = {
    "rl": [{"prompt": prompt} for prompt in _PROMPTS],
    "sft": [{"prompt": prompt, "completion": " one two"} for prompt in _PROMPTS],
    "rm": [{"prompt": prompt, "chosen": " one two", "rejected": " no"} for prompt in _PROMPTS],
}


def byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    symbols = ["<|end|>", "<|padding|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=symbols[0], pad_token=symbols[1])


class Checks:
    def __init__(self, backend: Backend, folder: Path) -> None:
        self.backend, self.folder = backend, folder

    def of_paths(self) -> Iterator[tuple[str, Check]]:
        for name in self.backend.fast_paths():
            yield f"path/{name}", functools.partial(self._path, name)

    def of_trainers(self) -> Iterator[tuple[str, Check]]:
        grpo = {"rl.algorithm": "grpo", "model.lora": {}, "memory.gradient_checkpointing": True}
        runs: dict[str, tuple[str, dict[str, Json]]] = {
            "ppo": ("rl", {"sampling.top_p": 0.9, "memory.offload_reference": True}),
            "grpo_lora": ("rl", grpo),
            **({"grpo_qlora": ("rl", grpo | {"model.quantize": "4bit"})} if can_quantize() else {}),
            **{trainer: (trainer, {}) for trainer in ("sft", "rm", "dpo", "distill")},
        }
        for name, (trainer, changes) in runs.items():
            yield f"trainer/{name}", functools.partial(self._trainer, name, trainer, changes)
        yield "resume", self._resume

    def _path(self, name: str) -> str:
        tried = {case: found[name] for case, found in self._verdicts.items() if name in found}
        if faults := [f"on {case}, {cause}" for case, cause in tried.items() if cause]:
            raise RunError("; ".join(faults))
        return f"agrees on {', '.join(tried)}" if tried else "not used by these models on this machine"

    @functools.cached_property
    def _verdicts(self) -> dict[str, dict[str, str | None]]:
        found = {}
        for family in FAMILIES:
            # fp32 shows the smallest faults, and some GPU paths run only in 16 bits.
            for name in ["fp32", *self.backend.fast_precisions()[:1]]:
                config = load_config([{"model": {"name": self._model(family)}, "sampling": {"top_p": 0.9}}])
                description, precision = describe(config.model_name), Precision(name)
                chat = description.chat_format("plain", has_conversations=False)
                trainee = Trainee(config, description, False, [precision])
                trainee.settle_precision([], World(self.backend.device), measure=False)
                text = np.array(description.tokenizer.encode("Pack my box with five dozen jugs."))
                probe = Probe(trainee.trainable(), precision, text, chat, config.optimizer, config.sampling, True)
                found[f"{family} in {name}"] = verdicts(self.backend, probe)
        return found

    def _trainer(self, name: str, trainer: str, changes: Mapping[str, Json]) -> str:
        last = self._train(name, trainer, changes).metrics[-1]
        if not last.get("grad_norm") or last["guards/rollbacks"]:
            raise RunError("its last step had no finite gradient")
        if (drift := last.get("policy/sampler_drift", 0)) > TOLERANCE:
            raise RunError(f"the sampler and the trainer are {drift:.3f} nats apart")
        return f"{last['step']} steps, gradient norm {last['grad_norm']:.3g}"

    def _resume(self) -> str:
        changes = {"train.deterministic": True}
        self._train("resumed", "rl", changes | {"rl.iterations": 1})
        runs = self._train("resumed", "rl", changes | {"train.resume": True}), self._train("unbroken", "rl", changes)
        resumed, unbroken = (load_file(RunFolder(run.run_dir).model / "model.safetensors") for run in runs)
        if gap := max(float((resumed[name] - unbroken[name]).abs().max()) for name in unbroken):
            raise RunError(f"the weights differ by up to {gap:.1e} from an unbroken run's")
        return "bit for bit"

    def _train(self, name: str, trainer: str, changes: Mapping[str, Json]) -> Result:
        settings: dict[str, Json] = {
            "output_dir": str(self.folder / name),
            "model": {"name": self._model("llama")},
            "train": {"batch_size": 4, "max_tokens": 64, "max_steps": None if trainer == "rl" else 4},
            "optimizer": {"lr": 1e-4},
            "sampling": {"max_prompt_tokens": 48, "max_new_tokens": 8},
            "rl": {"iterations": 2, "rollouts": 8, "epochs": 1},
            "distill": {"teacher": self._model("gpt_neox")},
        }
        rows = _ROWS[{"dpo": "rm", "distill": "sft"}.get(trainer, trainer)]
        reward = _distinct_characters if trainer == "rl" else None
        return train(
            settings, trainer=trainer, overrides=changes, prompts=rows[4:], eval_prompts=rows[:4], rewards=reward
        )

    def _model(self, family: str) -> str:
        if not (folder := self.folder / family).exists():
            torch.manual_seed(0)
            tokenizer = byte_tokenizer()
            # Weights this large keep the distributions far from uniform, where a fault would not show.
            values = _SIZES | FAMILIES[family] | {"initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 0}
            config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **values)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return str(folder)


def _distinct_characters(outputs: list[str]) -> list[int]:
    return [len(set(output)) for output in outputs]
