"""The model that a job trains: loaded once, measured, made trainable, and exported."""

import copy
import logging
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.backends import backend_for
from rlhf.config.schema import Config
from rlhf.errors import RunError
from rlhf.models.io import loading
from rlhf.models.io.descriptions import Description
from rlhf.models.io.prompting import Prompting, set_template_defaults
from rlhf.models.io.streaming import Named, merged_weights, write_weights
from rlhf.models.io.wrapper import wrapper_of
from rlhf.models.language_model import LanguageModel
from rlhf.models.layers import quantization
from rlhf.models.scalar import ScalarModel
from rlhf.models.structure import layer_kinds, layer_stacks, text_body, vision_parts
from rlhf.models.vision.training import TrainedTower
from rlhf.models.weights import storage, tuning
from rlhf.models.weights.offload import move_all_but_blocks
from rlhf.models.weights.precision import FP32, Precision, choose, error_of, logprobs_reader
from rlhf.training.checkpoints.store import is_finite
from rlhf.types import Ints, Tokens
from rlhf.world import World

log = logging.getLogger(__name__)

_PROBE_TOKENS, _PROBE_LENGTH = 512, 128
_SAMPLE_LAYERS = 2
_PEFT_TASKS = {"AutoModelForCausalLM": "CAUSAL_LM", "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM"}


class Trainee:
    precision: Precision

    def __init__(
        self,
        config: Config,
        description: Description,
        scores: bool,
        options: Sequence[Precision],
        may_downcast: bool = True,
        lazy: bool = False,
    ) -> None:
        """`may_downcast` allows storing frozen weights in 16 bits. It is off if the engine needs a single dtype.

        If `lazy`, the weights stay memory-mapped from their files, in their stored dtype, until an engine shards them.
        """
        self.lazy = lazy
        self.may_downcast = may_downcast and backend_for().prefers_half
        self.config, self.description, self.scores, self.options = config, description, scores, options
        self.lora: Any = None
        self.before_use: Callable[[LanguageModel | ScalarModel], None] = lambda model: None  # called by `trainable`
        self.model = self._load()

    def _load(self) -> PreTrainedModel:
        config, description, options = self.config, self.description, self.options
        transformers.set_seed(config.seed % 2**32)  # new weights must be the same on every rank and at every resume
        # A model that may end up in 16 bits loads in its stored dtype, so that no rank ever holds it in fp32.
        shrinks = config.model.quantize or (config.model.lora and any(map(self._downcasts, options)))
        is_edited = description.is_adapter or description.has_new_tokens
        stays_small = any(option.half_weights for option in options) or (shrinks and not is_edited)
        dtype = (
            "auto" if stays_small else loading.AS_STORED if self.lazy and not description.is_adapter else torch.float32
        )
        if self.scores:
            return loading.load_classifier(description, dtype, True, config.model.random_init)
        return loading.load_language_model(description, dtype, config.model.random_init)

    def settle_precision(self, texts: Sequence[Ints], world: World, measure: bool = True) -> None:
        """Rank 0 measures the options on `texts`, and all ranks take its choice."""
        if measure or not self.lazy:
            move_all_but_blocks(self.model, world.device)  # the blocks may fit only after they are cast or quantized
        read = self._reader(texts)

        def decide() -> Precision:
            unit = "standard deviations of a score" if self.scores else "nats a token"
            return choose(self.options, lambda option: error_of(option, self.model, self._wrap, read), unit)

        self.precision = world.on_main(decide) if measure else self.options[0]
        if self.lazy and measure and list(self.options) != [FP32]:
            del self.model  # frees the mapped pages that the measurement read
            self.model = self._load()
        tuning.freeze(self.model, self.config.model, self.description.has_new_tokens)
        if self.lazy:
            return
        if self.config.model.quantize:
            dtype = self.precision.dtype if self.precision.dtype.is_floating_point else torch.float32
            quantization.quantize(text_body(self.model), world.device, dtype)
        self.store(self.model)
        self.model.to(world.device)

    def store(self, model: PreTrainedModel) -> PreTrainedModel:
        """Casts each weight of this model, its reference or its teacher to the dtype that the run keeps it in."""
        downcast: set[Tensor] = set()
        if self._downcasts(self.precision):
            tables = storage.downcasts_embeddings(model.config, self.config.model)
            downcast = storage.downcast_frozen(model, self.precision.dtype, tables)
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter not in downcast:
                parameter.data = parameter.data.to(self.precision.weight_dtype)
        return model

    def frozen_copy(self, share: bool, device: torch.device | None = None) -> Any:
        """Call this before `trainable`, so that the copy has no adapters."""
        return self._wrap(self.store(tuning.frozen_copy(self.model, share, device)), self.precision)

    def stored_copy(self) -> Any:
        """Returns the starting model, still memory-mapped from its files."""
        return self._wrap(self._load().requires_grad_(False), self.precision)

    def first_layers(self, device: torch.device) -> Any:
        """Returns a model of only the first layers, to test the fast paths when the full model would not fit."""
        model = self._load()
        stack, kinds = (
            layer_stacks(text_body(model))[-1],
            [(k.mixer, k.mlp) for k in layer_kinds(model.config)],
        )
        del stack[max(_SAMPLE_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)) :]  # one of each kind stays
        loading.cast_weights(model.requires_grad_(False), self.precision.weight_dtype)
        stack.requires_grad_(True)
        return self._wrap(model.to(device), self.precision)

    def trainable(self) -> Any:
        settings = self.config.model
        if settings.lora:
            # Fast-path hooks must go under the adapters. Measuring the precision adds them, but a resume skips that.
            self._wrap(self.model, self.precision)
            transformers.set_seed(self.config.seed % 2**32)
            self.lora = tuning.add_lora(self.model, settings.lora, settings, self.description.resumed_tensors)
            for adapter in (parameter for parameter in self.model.parameters() if parameter.requires_grad):
                adapter.data = adapter.data.to(self.precision.weight_dtype)  # peft used the frozen weight's dtype
        if self.config.memory.gradient_checkpointing:
            tuning.use_gradient_checkpointing(self.model)
        wrapped = self._wrap(self.model, self.precision)
        if settings.train_vision:
            for part in vision_parts(self.model):
                tuning.checkpoint_layers(part)  # an image has many more patches than it gives tokens
            self.model.tower = TrainedTower(self.model)
        self.before_use(wrapped)
        return wrapped

    def fresh_copy(self) -> "Trainee":
        """Loads the starting model again, on the CPU."""
        fresh = Trainee(self.config, self.description, self.scores, [self.precision], self.may_downcast, self.lazy)
        if fresh.model.fingerprint != self.model.fingerprint:
            raise RunError(
                f"{self.description.name} no longer holds the weights that this run started from. Restore them and "
                "resume, or name them with `rlhf export --base`. The checkpoints are intact."
            )
        fresh.settle_precision([], World(torch.device("cpu")), measure=False)
        return fresh

    def load_trained(self, weight: Callable[[str], Tensor]) -> Iterator[Named] | None:
        """Copies in the trained weights, by their names in the model. Every rank must call this.

        If the blocks need never be in memory all at once, they are skipped, and the result streams the full model.
        """
        model, lora = self.model, self.config.model.lora
        names = {parameter: name for name, parameter in model.named_parameters()}
        in_blocks = {p for stack in layer_stacks(model) for p in stack.parameters() if p.requires_grad}
        adapts_embeddings = any("lora_" in name and p not in in_blocks for p, name in names.items())
        streams = self.lazy and not adapts_embeddings and not (lora and lora.export == "adapter")
        later = in_blocks if streams else set()
        for parameter in (parameter for parameter in names if parameter.requires_grad and parameter not in later):
            parameter.data = weight(names[parameter]).to("cpu", self.precision.weight_dtype, copy=True)
        return (
            merged_weights(model, lambda p: weight(names[p]).cpu() if p in later else p.detach()) if streams else None
        )

    def export(
        self,
        folder: Path,
        last_change: Callable[[PreTrainedModel], None] | None,
        prompting: Prompting,
        stream: Iterator[Named] | None = None,
    ) -> None:
        model, tokenizer = self.model, copy.deepcopy(self.description.tokenizer)
        set_template_defaults(tokenizer, self.config.model, prompting.system)
        deque(_finite(model.named_parameters()) if stream is None else (), maxlen=0)
        lora = self.config.model.lora
        dtype = torch.float32 if lora else self.precision.weight_dtype  # 16 bits would round an adapter's changes away
        if lora and lora.export == "adapter":
            base = Path(self.description.base)
            self.lora.active_peft_config.base_model_name_or_path = (
                str(base.resolve()) if base.exists() else self.description.base
            )
            self.lora.active_peft_config.revision = self.description.base_revision
            self.lora.active_peft_config.task_type = _PEFT_TASKS.get(self.description.loader(scores=False))
            self.lora.save_pretrained(folder, save_embedding_layers=self.description.has_new_tokens)
        else:
            wrapper = None if self.config.model.random_init else wrapper_of(self.description, model.config)
            if stream is None:
                quantization.dequantize(model)
                loading.cast_weights(model.cpu(), dtype)
                model = tuning.merge_adapters(self.lora) if lora else model
            if last_change:
                last_change(model)
            model.config.dtype, model.config.architectures = dtype, [type(model).__name__]
            if stream is None and not wrapper:
                model.generation_config = transformers.GenerationConfig()
                model.save_pretrained(folder)
            else:
                weights = _finite(merged_weights(model) if stream is None else stream)
                write_weights(wrapper.weights(weights) if wrapper else weights, folder, dtype)
                (wrapper.config_around(model.config) if wrapper else model.config).save_pretrained(folder)
        if not self.scores:
            generation = copy.deepcopy(self.description.generation_config)
            generation.eos_token_id = list(self.description.end_ids) or None
            prompting.set_stops(generation)
            # `save_pretrained` would refuse what many checkpoints hold, such as a temperature without `do_sample`.
            generation.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
        for path in self.description.processor_files() if self.description.config.sub_configs else ():
            shutil.copyfile(path, folder / path.name)
        if self.description.processor:
            self.description.processor.save_options(folder)

    def _downcasts(self, precision: Precision) -> bool:
        return self.may_downcast and storage.downcasts(self.config.model, precision)

    def _wrap(self, model: PreTrainedModel, precision: Precision) -> Any:
        return (loading.as_scalar_model if self.scores else loading.as_language_model)(model, precision)

    def _reader(self, texts: Sequence[Ints]) -> Callable[[Any], Tensor]:
        """Returns what to measure the precision on: log-probs, or random scores for a classifier with no head yet."""
        batch: list[Tokens] = []
        for ids in texts:
            if len(ids) > 1 and sum(map(len, batch)) < _PROBE_TOKENS:
                batch.append(Tokens.of(ids[:1].tolist(), ids[1:_PROBE_LENGTH].tolist()))
        batch = batch or [Tokens.of([0], range(1, 8))]
        if not self.scores:
            return logprobs_reader(batch)

        def read(model: ScalarModel) -> Tensor:
            hidden = model.states(batch).float()
            direction = torch.randn(hidden.shape[1], generator=torch.Generator().manual_seed(0)).to(hidden.device)
            scores = hidden @ direction
            return (scores - scores.mean()) / scores.std()

        return read


def _finite(weights: Iterable[Named]) -> Iterator[Named]:
    for name, weight in weights:
        if not is_finite(weight):
            raise RunError(f"`{name}` is not finite, so the model was not exported. Resume from a checkpoint.")
        yield name, weight
