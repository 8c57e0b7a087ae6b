"""Loads a model's weights once, and resizes its embeddings to fit the tokenizer."""

import copy
import functools
import hashlib
import logging
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlhf.backends.modules import replace_module
from rlhf.config.schema import Model
from rlhf.errors import InputError, brief, suggest
from rlhf.models.forward.packed_model import PackedModel
from rlhf.models.forward.plain import PlainModel
from rlhf.models.forward.seq2seq import Seq2SeqModel
from rlhf.models.io.descriptions import Description, optional_file
from rlhf.models.io.quantized import check_readable, forget_quantization, load_dequantized, stored_method
from rlhf.models.io.trained import Trained
from rlhf.models.language_model import LanguageModel
from rlhf.models.layers.experts import group_experts
from rlhf.models.layers.layout import can_pack
from rlhf.models.layers.linear import use_kernels
from rlhf.models.layers.quantization import import_peft
from rlhf.models.scalar import Fp32Linear, ScalarModel, shift_scores
from rlhf.models.structure import buildable, layer_stacks, text_config
from rlhf.models.vision.classifier import vision_classifier_class
from rlhf.models.vision.processor import has_vision
from rlhf.models.vision.tower import Dtypes, Tower
from rlhf.models.weights.precision import Precision
from rlhf.models.weights.tuning import add_lora, freeze, matching, merge_adapters

log = logging.getLogger(__name__)

AS_STORED = "stored"  # the files' dtype; "auto" would round the weights to the dtype that the config names


def check_family(description: Description, scores: bool) -> None:
    """Refuses a family that transformers cannot build as a classifier (with `scores`) or as a language model."""
    config = description.config
    if scores and has_vision(config):
        return
    if scores:
        families, kind = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, "sequence classifier"
    elif config.is_encoder_decoder:
        families, kind = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, "text-to-text model"
    elif description.loader(scores) == "AutoModelForImageTextToText":
        return
    else:
        families, kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, "causal language model"
    if type(config) not in families:
        ending = "; a reward model need not share the policy's." if scores else "."
        raise InputError(
            f"`{description.name}` is of the family {config.model_type}, for which transformers "
            f"{transformers.__version__} has no {kind}. Name a model of another family{ending}"
        )


def adapted_skeleton(description: Description, settings: Model, scores: bool) -> tuple[Any, list[str]]:
    """Returns the model with adapters on the meta device, and its module and weight names from before adding them."""
    assert settings.lora
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        kind = _classifier_class(description.config) if scores else getattr(transformers, description.loader(scores))
        model = kind.from_config(buildable(description.config))
        names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
        return add_lora(model, settings.lora, settings), names


def check_lora_targets(description: Description, settings: Model, scores: bool) -> None:
    """Refuses a LoRA target that matches no module, before any weights load."""
    if not (lora := settings.lora) or (isinstance(lora.target_modules, str) and not lora.other_settings):
        return
    skeleton, names = adapted_skeleton(description, settings, scores)
    # peft translates the names that experts had before transformers stacked them.
    left = skeleton.active_peft_config.target_modules
    targets = [] if isinstance(lora.target_modules, str) else [name for name in lora.target_modules if name in left]
    ends = {"target_modules": targets, "exclude_modules": lora.exclude_modules, "modules_to_save": lora.modules_to_save}
    patterns = {
        key: {own: own} if isinstance(own, str) else {name: rf"(.*\.)?{re.escape(name)}" for name in own or ()}
        for key, own in (ends | {"target_parameters": lora.target_parameters}).items()
    }
    for key in ("rank_pattern", "alpha_pattern"):
        patterns[key] = {name: rf"(.*\.)?({name})" for name in getattr(lora, key)}
    for key, own in patterns.items():
        for target in (target for target in own if not any(re.fullmatch(own[target], name) for name in names)):
            known = {name.rpartition(".")[2] for name in names} - {"", "weight", "bias"}
            raise InputError(
                f"`model.lora.{key}`: {description.name} has no `{target}`. "
                + suggest(target, (name for name in known if not name.isdecimal()))
            )
    model = skeleton.get_base_model()
    saved = {weight for module in matching(model, lora.modules_to_save) for weight in module.parameters()}
    if settings.quantize and any(
        w in saved and w.ndim > 1 for stack in layer_stacks(model) for w in stack.parameters()
    ):
        raise InputError("`model.lora.modules_to_save` names a layer that `model.quantize` freezes. Remove one.")


def load_language_model(
    description: Description, dtype: torch.dtype | str = torch.float32, random_init: bool = False
) -> PreTrainedModel:
    kind = getattr(transformers, description.loader(scores=False))
    return _load(kind, description, description.config, dtype, random_init)


def load_classifier(
    description: Description,
    dtype: torch.dtype | str = torch.float32,
    new_head: bool = False,
    random_init: bool = False,
) -> PreTrainedModel:
    """A model with no scoring head gets a fresh one if `new_head` is set, and is refused otherwise."""
    config = copy.deepcopy(description.config)
    if new_head:
        config.num_labels = 1
    model = _load(_classifier_class(config), description, config, dtype, random_init, new_head)
    if type(head := getattr(model, "score", None)) is nn.Linear:
        replace_module(model, "score", Fp32Linear, head.in_features, head.out_features, head.bias is not None)
    return model


def as_language_model(model: PreTrainedModel, precision: Precision) -> LanguageModel:
    _use_precision(model, precision)
    if can_pack(model.config):
        return PackedModel(model, precision.dtype, precision.attention_dtype)
    return (Seq2SeqModel if model.config.is_encoder_decoder else PlainModel)(model, precision.dtype)


def as_scalar_model(model: PreTrainedModel, precision: Precision) -> ScalarModel:
    _use_precision(model, precision)
    return ScalarModel(model, precision.attention_dtype)


def _use_precision(model: PreTrainedModel, precision: Precision) -> None:
    use_kernels(model, precision.dtype, precision.weight_dtype)
    group_experts(model.base_model, precision.dtype)
    if tower := getattr(model, "tower", None):
        tower.dtypes = precision.dtype, precision.weight_dtype


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, leaves buffers alone: rotary frequencies in 16 bits would shift every position."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _load(
    kind: type[PreTrainedModel],
    description: Description,
    config: PreTrainedConfig,
    dtype: torch.dtype | str,
    random_init: bool,
    new_head: bool = False,
) -> PreTrainedModel:
    pad_id, config = getattr(text_config(config), "pad_token_id", None), buildable(config)
    random_state = torch.get_rng_state()
    if dtype == AS_STORED:
        config, dtype = copy.deepcopy(config), "auto"
        config.dtype = None
    if random_init:
        forget_quantization(config)
        model = kind.from_config(config, dtype=torch.float32)
        model.fingerprint = "random"
    else:
        load: Callable[..., tuple[PreTrainedModel, dict[str, set[str]]]]
        if description.in_memory:
            load = functools.partial(description.in_memory.load, kind, config)
        elif description.trained:
            load = _loader_of(description.trained, kind, config)
        else:
            load = functools.partial(
                kind.from_pretrained, description.base, revision=description.base_revision, config=config
            )
            if stored_method(config):
                check_readable(description.base, config)
                load = functools.partial(load_dequantized, load, config)
        try:
            model, report = load(dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True)
        except (OSError, ValueError, RuntimeError, ImportError) as error:  # a quantized one needs its library
            raise InputError(f"The weights of `{description.base}` did not load ({brief(error)}).") from None
        absent = {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}
        fresh = {name for name in absent if not name.startswith(f"{model.base_model_prefix}.") or "pooler" in name}
        if missing := sorted(absent - (fresh if new_head else set(description.adapter_head))):
            raise InputError(
                f"`{description.base}` lacks weights that a {type(model).__name__} needs ({', '.join(missing[:3])}), "
                "so they would be random. Name a model of that kind; `rlhf rm` trains a reward model."
            )
        for name in fresh & {"score.weight"}:
            nn.init.zeros_(model.get_parameter(name))  # Pythia's hidden states would make random scores huge
        source = description.in_memory or description.trained
        model.fingerprint = source.fingerprint if source else _fingerprint(model, absent)
    if description.is_adapter:
        model = _with_adapter(model, description)
    _fit_vocabulary(model, description, upcast=dtype == "auto")  # so that 16 bits do not round the new rows
    if pad_id is not None and pad_id < text_config(model.config).vocab_size:
        text_config(model.config).pad_token_id = pad_id
    if description.processor:
        holds_tower = hasattr(model.base_model, "get_image_features")
        reload = functools.partial(_load, kind, description, config, AS_STORED, random_init, new_head)
        load_tower = functools.partial(_with_tower, reload if holds_tower else None, description, random_state)
        model.tower = description.tower = description.tower or Tower(description.processor, load_tower)
    # Evaluation mode throughout: dropout would make the trainer disagree with the sampler.
    return model.eval()


def _with_tower(
    reload: Callable[[], PreTrainedModel] | None, description: Description, random_state: torch.Tensor, dtypes: Dtypes
) -> PreTrainedModel:
    """Without `reload`, transformers loads only the text model, as of Qwen3.5, so no run has changed the tower."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)  # so that random weights come out the same
        if reload:
            model = reload()
        else:
            while description.trained:
                description = description.trained.start
            base = replace(description, name=description.base, adapter_head=())
            model = _load(transformers.AutoModelForImageTextToText, base, base.config, AS_STORED, random_init=False)
    use_kernels(model, *dtypes)
    return model


def _loader_of(
    trained: Trained[Description], kind: type[PreTrainedModel], config: PreTrainedConfig
) -> Callable[..., tuple[PreTrainedModel, dict[str, set[str]]]]:
    """Like `kind.from_pretrained` on the merged export of a checkpoint, but with no files."""
    start, settings = trained.start, trained.config.model
    dtype = Precision(**trained.checkpoint.state["precision"]).weight_dtype
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(trained.config.seed % 2**32)  # for new weights that stayed frozen
        if trained.scores:
            source = load_classifier(start, dtype, True, settings.random_init)
        else:
            source = load_language_model(start, dtype, settings.random_init)
        cast_weights(source, dtype)
        freeze(source, settings, start.has_new_tokens)
        adapters = settings.lora and add_lora(source, settings.lora, settings, start.resumed_tensors)
    trained.load_into(source)
    if adapters:
        cast_weights(source, dtype := torch.float32)
        source = merge_adapters(adapters)
    if trained.scores:
        shift_scores(source, trained.centring_shift())
    for key in ("tie_word_embeddings", "score_offset"):  # which merging and centring may change
        if hasattr(source.config, key):
            for part in (config, text_config(config)):
                setattr(part, key, getattr(source.config, key))
    if rows := getattr(
        text_config(source.config), "vocab_size_per_layer_input", None
    ):  # Gemma 4's grow with the others
        text_config(config).vocab_size_per_layer_input = rows
    config.dtype = dtype
    with torch.device("meta"):
        empty = kind(config) if issubclass(kind, PreTrainedModel) else kind.from_config(config)
    # Use the on-disk weight names, since a model is saved under the names that it was loaded with.
    weights = revert_weight_conversion(source, source.state_dict())
    return functools.partial(type(empty).from_pretrained, None, config=empty.config, state_dict=weights)


def _with_adapter(model: PreTrainedModel, description: Description) -> PreTrainedModel:
    peft = import_peft()
    if description.adapter_rows:
        model.resize_token_embeddings(description.adapter_rows, mean_resizing=False)
    _grow_embeddings(model, description.known_tokens)
    settings = peft.PeftConfig.from_pretrained(description.name, revision=description.revision)
    if not description.adapter_head:
        settings.task_type = None  # a language model's adapter may go on a classifier
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # peft would go on without them
            wrapper = peft.PeftModel.from_pretrained(
                model, description.name, config=settings, revision=description.revision
            )
    except (OSError, ValueError, RuntimeError, KeyError, UserWarning) as error:
        raise InputError(
            f"The adapter `{description.name}` does not fit `{description.base}` as a {type(model).__name__} "
            f"({brief(error)}). Merge it with peft, and name the merged model."
        ) from None
    model = merge_adapters(wrapper).requires_grad_(True)
    model.fingerprint += _file_fingerprint(description.name, description.revision)
    return model


def _file_fingerprint(adapter: str, revision: str | None) -> str:
    """Hashes an adapter's file, since its merged weights would differ between machines in the last bit."""
    files = (optional_file(adapter, f"adapter_model.{suffix}", revision) for suffix in ("safetensors", "bin"))
    with open(next(filter(None, files)), "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _fingerprint(model: nn.Module, fresh: set[str]) -> str:
    """Hashes a sample of each weight, so that a resumed run can check that it starts from the same model."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if name not in fresh:
            sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 251)]
            digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _grow_embeddings(model: PreTrainedModel, rows: int) -> None:
    if rows > text_config(model.config).vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)


@torch.no_grad()
def _fit_vocabulary(model: PreTrainedModel, description: Description, upcast: bool) -> None:
    """New tokens start at the mean of the older ones, which leaves the model's predictions almost as they were."""
    first, end = description.known_tokens, len(description.tokenizer)
    model.token_count = end
    _grow_embeddings(model, end)
    if first >= end:
        return
    log.info("%d tokens are new to %s.", end - first, description.base)
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings()
    if upcast:
        for weight in (inputs, *([] if outputs is None else outputs.parameters())):
            weight.data = weight.data.float()
    for weight in [] if outputs is None else outputs.parameters():
        weight[first:end] = weight[:first].float().mean(0)
    # A little noise makes the new tokens' input embeddings distinct.
    noise = torch.randn(end - first, inputs.shape[1], generator=torch.Generator().manual_seed(first))
    inputs[first:end] = inputs[:first].float().mean(0) + noise * 0.1 * inputs[:first].float().std(0)


def _classifier_class(config: PreTrainedConfig) -> Any:
    if hasattr(config, "pooling"):
        return _open_assistant_class()
    if has_vision(config) and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return vision_classifier_class(config.model_type)
    return transformers.AutoModelForSequenceClassification


@functools.cache
def _open_assistant_class() -> type[PreTrainedModel]:
    """Open-Assistant's reward model is a GPT-NeoX classifier whose head is called `out_proj` and has a bias."""

    class GPTNeoXRewardModel(transformers.GPTNeoXPreTrainedModel):
        def __init__(self, config: PreTrainedConfig) -> None:
            super().__init__(config)
            self.gpt_neox = transformers.GPTNeoXModel(config)
            self.out_proj = Fp32Linear(config.hidden_size, 1)
            self.post_init()

        @property
        def score(self) -> nn.Linear:
            return self.out_proj

    return GPTNeoXRewardModel
