"""The checks. Each returns a short description of its result, or raises."""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from rlhf.api import Result, train
from rlhf.backends.base import Backend
from rlhf.config import load_config
from rlhf.config.yaml_files import dump_yaml
from rlhf.errors import RunError, brief, excerpt
from rlhf.jobs.preflight.path_check import GPU_TOKENS, Probe, verdicts
from rlhf.jobs.preflight.sizes import fastest_memory
from rlhf.jobs.trainee import Trainee
from rlhf.json_lines import Row, append_lines, read_lines
from rlhf.models.io.descriptions import describe
from rlhf.models.language_model import LanguageModel
from rlhf.models.layers.quantization import can_quantize
from rlhf.models.prediction import Distribution
from rlhf.models.weights.precision import FP32, TOLERANCE, Precision, candidates
from rlhf.reporting.run_folder import RunFolder
from rlhf.selftest.workload import byte_tokenizer
from rlhf.types import Json, Tokens
from rlhf.world import World

Check = Callable[[], str | Row]

_WINDOWS = {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1}
_WIDE = {"hidden_size": 1024, "initializer_range": 0.03}  # the compiler makes other kernels for a real width
_LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
FAMILIES: dict[str, dict[str, Json]] = {
    "llama": {"num_key_value_heads": 1},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 128, **_WINDOWS, **_WIDE},
    "gpt_neox": {},
    "gpt_oss": {"num_key_value_heads": 1, "num_local_experts": 8, "num_experts_per_tok": 6, "initializer_range": 0.05},
    "qwen3_5_text": {"num_key_value_heads": 1, "layer_types": ["linear_attention", "full_attention"], **_LINEAR},
}
TWO_RANKS = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "rlhf"),
]
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
_PROMPTS = [f"Count to {number}:" + " and on" * (number % 3) for number in range(24)]
_ROWS = {
    "rl": [{"prompt": prompt} for prompt in _PROMPTS],
    "sft": [{"prompt": prompt, "completion": " one two"} for prompt in _PROMPTS],
    "rm": [{"prompt": prompt, "chosen": " one two", "rejected": " no"} for prompt in _PROMPTS],
}


class Checks:
    def __init__(self, backend: Backend, folder: Path) -> None:
        self.backend, self.folder = backend, folder
        self._text = np.random.default_rng(0).integers(2, 256, GPU_TOKENS)

    def all(self) -> Iterator[tuple[str, Check]]:
        for name in self.backend.fast_paths():
            yield f"path/{name}", functools.partial(self._path, name)
        for family in FAMILIES:
            yield f"transformers/{family}", functools.partial(self._like_transformers, family)
        yield from self.of_trainers()
        if self.backend.device_count() > 1:
            for engine in ("ddp", "fsdp2"):
                yield f"two_ranks/{engine}", functools.partial(self.on_two_ranks, engine)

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

    def on_two_ranks(self, engine: str) -> str:
        """The same iteration must give the same gradient on two ranks as on one."""
        data = self.folder / f"{engine}.jsonl"
        append_lines(data, _ROWS["rl"])
        inputs = {"datasets": [{"path": str(data)}], "rewards": [{"function": f"{__name__}:distinct_characters"}]}
        settings: Row = self._settings(f"{engine}_2", "rl") | inputs
        settings["model"]["precision"], settings["rl"]["iterations"] = "fp32", 1
        alone = train(settings, overrides={"output_dir": str(self.folder / f"{engine}_1")}).metrics[-1]["grad_norm"]
        settings["parallel"] = {"fsdp": engine == "fsdp2"}
        (file := self.folder / f"{engine}.yaml").write_text(dump_yaml(settings), encoding="utf-8")
        ran = subprocess.run([*TWO_RANKS, "rl", "--configs", file], capture_output=True, text=True, errors="replace")
        print(ran.stderr)  # which may say that a fast path was switched off
        if ran.returncode:
            error = RunFolder(settings["output_dir"]).path / "error.txt"
            raise RunError(excerpt((error.read_text("utf-8") if error.exists() else ran.stderr)[-400:], 400))
        together = read_lines(RunFolder(settings["output_dir"]).metrics)[-1]["grad_norm"]
        if not abs(together - alone) <= 0.01 * alone:
            raise RunError(f"the gradient's norm is {together:.4g}, and on one rank {alone:.4g}")
        return f"gradient norm {together:.3g}, as on one rank"

    def _path(self, name: str) -> str:
        tried = {case: found[name] for case, found in self._verdicts.items() if name in found}
        if faults := [f"on {case}, {cause}" for case, cause in tried.items() if cause]:
            raise RunError("; ".join(faults))
        if not tried and self.backend.is_gpu:
            raise RunError("no model reached it, so it was not tested")
        return f"agrees on {', '.join(tried)}" if tried else "not used by these models on this machine"

    @functools.cached_property
    def _verdicts(self) -> dict[str, dict[str, str | None]]:
        """fp32 shows the smallest faults, and the other precision is the one that a run starts with."""
        found: dict[str, dict[str, str | None]] = {}
        for family in FAMILIES:
            for precision in dict.fromkeys([FP32, self._usual_precision]):
                try:
                    found[f"{family} in {precision.name}"] = verdicts(self.backend, self._probe(family, precision))
                except Exception as error:  # the other cases still tell something
                    cause = f"the reference code failed with {brief(error)}"
                    found[f"{family} in {precision.name}"] = dict.fromkeys(self.backend.fast_paths(), cause)
        return found

    @property
    def _usual_precision(self) -> Precision:
        return candidates(load_config([{}]).model, self.backend.device, has_masters=False)[0]

    def _probe(self, family: str, precision: Precision, adapts: bool = True) -> Probe:
        lora: Json = {} if adapts and family in ("llama", "gpt_oss") else None
        sampling = {"top_p": 1.0 if family == "qwen3" else 0.9}
        config = load_config([{"model": {"name": self._model(family), "lora": lora}, "sampling": sampling}])
        description = describe(config.model_name)
        config = config.model_copy(update={"memory": fastest_memory(config, description.config)})
        trainee = Trainee(config, description, False, [precision])
        trainee.settle_precision([], World(self.backend.device), measure=False)
        model, chat = trainee.trainable(), description.chat_format("plain", has_conversations=False)
        for weight in (weight for name, weight in model.named_parameters() if "lora_B" in name):
            weight.data.copy_(torch.randn(weight.shape) / 20)  # at 0, the adapters would hide any fault
        return Probe(model, precision, self._text, chat, config.optimizer, config.sampling, True, GPU_TOKENS)

    def _like_transformers(self, family: str) -> str:
        """The paths' checks share the layers' code with what they check, and this one does not."""
        ours = self._probe(family, self._usual_precision, adapts=False).model
        assert isinstance(ours, LanguageModel)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(self._model(family), attn_implementation="eager")
        ids = torch.as_tensor(self._text)
        expected = theirs(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        expected.sum().backward()
        prediction = ours([Tokens.of(ids[:1].tolist(), ids[1:].tolist())])
        loss, logprobs = prediction.loss(Distribution(ours.vocabulary), lambda chunk, _: chunk.sum())
        loss.backward()
        gap, pairs = float((logprobs.cpu() - expected.detach()).abs().mean()), []
        for name, weight in theirs.named_parameters():
            pairs.append((ours.model.get_parameter(name).grad.to_dense().cpu().flatten(), weight.grad.flatten()))
        found, right = map(torch.cat, zip(*pairs, strict=True))
        error = float((found - right).norm() / right.norm())
        if not (gap <= TOLERANCE and error <= 0.1):
            raise RunError(f"the log-probs are off by {gap:.3g} nats, and the gradient by {error:.1%}")
        return f"log-probs within {gap:.1e} nats of fp32, and the gradient within {error:.1%}"

    def _trainer(self, name: str, trainer: str, changes: Mapping[str, Json]) -> str:
        last = self._train(name, trainer, changes).metrics[-1]
        if not last.get("grad_norm") or last["guards/rollbacks"]:
            raise RunError("its last step had no finite gradient")
        if (drift := last.get("policy/sampler_drift", 0)) > TOLERANCE:
            raise RunError(f"the sampler and the trainer are {drift:.3f} nats apart")
        return f"{last['step']} steps, gradient norm {last['grad_norm']:.3g}"

    def _resume(self) -> str:
        changes = {"train.deterministic": True, "memory.gradient_checkpointing": True}
        self._train("resumed", "rl", changes | {"rl.iterations": 1})
        runs = self._train("resumed", "rl", changes | {"train.resume": True}), self._train("unbroken", "rl", changes)
        resumed, unbroken = (load_file(RunFolder(run.run_dir).model / "model.safetensors") for run in runs)
        if gap := max(float((resumed[name] - unbroken[name]).abs().max()) for name in unbroken):
            raise RunError(f"the weights differ by up to {gap:.1e} from an unbroken run's")
        return "bit for bit"

    def _settings(self, name: str, trainer: str) -> dict[str, Json]:
        return {
            "output_dir": str(self.folder / name),
            "model": {"name": self._model("llama")},
            "train": {"batch_size": 4, "max_tokens": 64, "max_steps": None if trainer == "rl" else 4},
            "optimizer": {"lr": 1e-4},
            "sampling": {"max_prompt_tokens": 48, "max_new_tokens": 20},
            "rl": {"iterations": 2, "rollouts": 8, "epochs": 1},
            "distill": {"teacher": self._model("gpt_neox")},
        }

    def _train(self, name: str, trainer: str, changes: Mapping[str, Json]) -> Result:
        settings, rows = self._settings(name, trainer), _ROWS[{"dpo": "rm", "distill": "sft"}.get(trainer, trainer)]
        reward = distinct_characters if trainer == "rl" else None
        return train(
            settings, trainer=trainer, overrides=changes, prompts=rows[4:], eval_prompts=rows[:4], rewards=reward
        )

    def _model(self, family: str) -> str:
        if not (folder := self.folder / family).exists():
            torch.manual_seed(0)
            tokenizer = byte_tokenizer()
            # Weights this large keep the distributions far from uniform, where a fault would not show.
            values = _SIZES | {"initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 0} | FAMILIES[family]
            config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **values)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return str(folder)


def distinct_characters(outputs: list[str]) -> list[int]:
    return [len(set(output)) for output in outputs]
