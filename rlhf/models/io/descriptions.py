"""What can be known about a model without its weights: its config and its tokenizer."""

import copy
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from rlhf.config.schema import GIVEN, Config, Model
from rlhf.data.templates.chat import ChatFormat, Seq2SeqFormat, add_control_tokens
from rlhf.data.templates.template import Refused
from rlhf.errors import InputError, brief
from rlhf.models.io.chat_templates import ChatTemplate, read_chat_template
from rlhf.models.io.checkpoint import Checkpoint, checkpoint_at, outdated_model_notice, refusing_damaged
from rlhf.models.io.prompting import set_template_defaults
from rlhf.models.io.quantized import forget_quantization
from rlhf.models.io.trained import Trained, chat_format_of
from rlhf.models.structure import language_model_loader, text_config
from rlhf.models.vision.processor import FILES, ImageProcessor, has_vision
from rlhf.models.vision.tower import Tower
from rlhf.resources import tolerating

log = logging.getLogger(__name__)

OPEN_ASSISTANT_REWARD_MODEL = "gpt_neox_reward_model"
_TOKEN_TABLE = re.compile(
    r"(?:^|\.)(?:embed_tokens|embed_in|wte|word_embeddings|shared|lm_head|embed_out)\."
    r"(weight|base_layer\.weight|lora_B\.weight|lora_embedding_A)$"
)
_SCORING_HEAD = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


class LoadedWeights(Protocol):
    """Weights that are already in memory rather than in a folder."""

    @property
    def fingerprint(self) -> str: ...

    def tensors(self) -> dict[str, Callable[[], torch.Tensor]]: ...

    def load(
        self, kind: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype | str, **options: bool
    ) -> tuple[PreTrainedModel, dict[str, set[str]]]: ...


@dataclass
class Description:
    name: str
    base: str  # where the weights are: `name`, or the model under it if `name` is an adapter
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    known_tokens: int  # how many tokens the weights were trained with; the run may add more to `tokenizer`
    turn_end_ids: tuple[int, ...] = ()  # what ends the assistant's turn in the format that `chat_format` chose
    revision: str | None = None  # of `name`
    base_revision: str | None = None
    adapter_head: tuple[str, ...] = ()  # the non-LoRA weights of an adapter that has a scoring head
    resumed_tensors: tuple[str, ...] = ()  # the tensor names in the checkpoint that a run resumes from
    in_memory: LoadedWeights | None = None
    trained: "Trained[Description] | None" = None  # if `name` is a checkpoint
    adapter_rows: int | None = None  # the row count of the embeddings that an adapter holds or adapts
    image_options: Mapping[str, Any] = field(default_factory=dict)
    trains_vision: bool = False  # this run or a checkpoint's does, so the tower must load with the text model
    tower: Tower | None = None  # all the copies of a vision model share one, which the first of them creates

    @property
    def has_new_tokens(self) -> bool:
        return len(self.tokenizer) > self.known_tokens

    @property
    def is_adapter(self) -> bool:
        return self.base != self.name

    @property
    def context(self) -> int | None:
        text = text_config(self.config)
        positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        if not positions or positions < 0:
            return None
        # RoBERTa-style models count their positions from 2.
        return positions - 2 if self.tokenizer.model_max_length == positions - 2 else positions

    @property
    def is_classifier(self) -> bool:
        if self.trained:
            return self.trained.scores
        kinds = self.config.architectures or []
        return bool(self.adapter_head) or any("Classification" in kind or "Reward" in kind for kind in kinds)

    def loader(self, scores: bool) -> str:
        """Returns the name of the transformers Auto class that loads the trained model."""
        if scores:
            return "AutoModelForSequenceClassification"
        return "AutoModelForImageTextToText" if self.trains_vision else language_model_loader(self.config)

    def see_as(self, settings: Model) -> None:
        """Takes the settings about images. Call this before the first use of `processor`."""
        self.image_options = settings.image_options
        self.trains_vision |= settings.train_vision and has_vision(self.config)

    @cached_property
    def processor(self) -> ImageProcessor | None:
        """None if the model reads only text. Nothing is loaded until an image needs it."""
        if not has_vision(self.config):
            return None
        inherited = self.trained.config.model.image_options if self.trained else {}
        options = {**inherited, **self.image_options}
        return ImageProcessor(self.name, self.config, self.tokenizer, self.processor_files, options)

    def image_template(self) -> ChatTemplate | None:
        """Returns the processor's chat template, if it is not the tokenizer's, which may then not show images."""
        if not self.processor or self.trained or self.processor_files(["chat_template.jinja"]):
            return None
        stored = (json.loads(path.read_bytes()) for path in self.processor_files(["chat_template.json", FILES[0]]))
        text = next(filter(None, (values.get("chat_template") for values in stored)), None)
        return ChatTemplate(text, []) if text and text != self.tokenizer.chat_template else None

    def processor_files(self, names: Sequence[str] = FILES) -> list[Path]:
        """Returns the processor files that a multimodal model has beside its tokenizer."""
        if self.trained:
            return self.trained.start.processor_files(names)
        for name, revision in {self.name: self.revision, self.base: self.base_revision}.items():
            with tolerating(OSError, ValueError):  # a model that was given in Python may have no files
                found = (optional_file(name.removeprefix(GIVEN), file, revision) for file in names)
                if paths := [Path(path) for path in found if path]:
                    return paths
        return []

    def tokens_unlike(self, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """Returns those of `tokenizer`'s tokens that this model lacks, or has under another id."""
        own = self.tokenizer.get_vocab()
        return [token for token, index in tokenizer.get_vocab().items() if own.get(token) != index]

    def separate_pad_token(self) -> None:
        """transformers reads a classifier at the last token that is not padding, and that must be the final EOS."""
        if self.tokenizer.pad_token in (None, self.tokenizer.eos_token):
            self.tokenizer.add_special_tokens({"pad_token": "<|padding|>"})
        text_config(self.config).pad_token_id = self.tokenizer.pad_token_id

    def chat_format(
        self,
        choice: str,
        has_conversations: bool,
        added_tokens: Sequence[str] = (),
        template_options: Mapping[str, Any] | None = None,
        template: ChatTemplate | None = None,
    ) -> ChatFormat:
        """This may add tokens to `tokenizer`, so call it before loading the weights."""
        if template:
            if self.config.is_encoder_decoder:
                raise InputError("An encoder-decoder model takes no chat template. Remove `model.chat_template`.")
            add_control_tokens(self.tokenizer, template.install(self.tokenizer))
        if self.config.is_encoder_decoder:
            return Seq2SeqFormat(self.tokenizer, "raw" if choice == "raw" else "plain", added_tokens=added_tokens)
        options = added_tokens, template_options, self.end_ids, self.processor
        chat = ChatFormat(self.tokenizer, choice, has_conversations, *options)
        if template:
            try:
                chat.template.frame({})
            except Refused as cause:
                raise InputError(f"`model.chat_template` cannot format a question and its reply: {cause}.") from None
        self.turn_end_ids = chat.turn_end_ids
        return chat

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """An adapter's own generation config, or else the base's. If neither has the file, config.json is used."""
        if self.trained:
            generation = copy.deepcopy(self.trained.start.generation_config)
            generation.eos_token_id = list(self.trained.start.end_ids) or None
            self.trained.prompting.set_stops(generation)
            return generation
        try:
            for name, revision in {self.name: self.revision, self.base: self.base_revision}.items():
                with tolerating(OSError):
                    return GenerationConfig.from_pretrained(name, revision=revision)
            values, _ = PreTrainedConfig.get_config_dict(self.base, revision=self.base_revision)
            return GenerationConfig.from_model_config(values)
        except ValueError as error:
            raise InputError(f"Fix the generation_config.json of `{self.name}`. ({brief(error)})") from None

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Every token that ends a response."""
        listed = self.generation_config.eos_token_id
        ids = {self.tokenizer.eos_token_id, *self.turn_end_ids, *(listed if isinstance(listed, list) else [listed])}
        return tuple(sorted(index for index in ids if index is not None and 0 <= index < len(self.tokenizer)))


def describe(name: str, tokenizer_name: str | None = None, revision: str | None = None) -> Description:
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if (Path(name) / "model" / "tokenizer.json").is_file():
        name = str(Path(name) / "model")  # a run folder means its exported model
    elif (Path(name) / "checkpoints").is_dir() and not any(Path(name).glob("*config.json")):
        raise InputError(
            f"The run {name} has exported no model. Name one of the folders in {Path(name, 'checkpoints')}."
        )
    if Path(name).name == "model" and (notice := outdated_model_notice(Path(name).parent)):
        log.warning("%s", notice)
    if revision and Path(name).is_dir():
        log.warning("`revision: %s` has no effect on %s, which is a local folder.", revision, name)
        revision = None
    if checkpoint := checkpoint_at(name):
        return _as_exported(as_trained(checkpoint, checkpoint.config()), tokenizer_name)
    try:
        adapter = _adapter_config(name, revision)
        base, base_revision = (
            (adapter["base_model_name_or_path"], adapter.get("revision")) if adapter else (name, revision)
        )
        config = _config(base, base_revision)
        shapes = _adapter_shapes(name, revision) if adapter else {}
        head = _adapter_head(shapes, config)
    except Exception as error:  # transformers and the Hub client share no error type
        at_revision = f" at revision `{revision}`" if revision else ""
        raise InputError(
            f"The model `{name}` was not found{at_revision}, or is not one that "
            "transformers loads without remote code. Give a folder with a config.json, or a Hub id that your login "
            f"(`hf auth login`) can read. ({brief(error)})"
        ) from None
    has_own = base == name or optional_file(name, "tokenizer_config.json", revision)
    source = tokenizer_name or (name if has_own else base)
    tokenizer = load_tokenizer(source, config, {base: base_revision, name: revision}.get(source))
    rows = _adapter_rows(shapes)
    known = min(len(tokenizer), rows or (len(tokenizer) if adapter else text_config(config).vocab_size))
    return Description(name, base, config, tokenizer, known, (), revision, base_revision, head, adapter_rows=rows)


def chat_template_of(settings: Model) -> ChatTemplate | None:
    source = settings.chat_template
    return read_chat_template(source, lambda name: describe(name).tokenizer) if source else None


def as_trained(checkpoint: Checkpoint, config: Config) -> Trained[Description]:
    """Describes the model that the checkpoint's run started from, with that run's added tokens and chat format."""
    settings = config.model
    try:
        start = describe(config.model_name, settings.tokenizer, settings.revision)
    except InputError as error:
        raise InputError(
            f"The checkpoint {checkpoint.path} needs the model that it was trained from. If that has moved, use "
            f"`rlhf export --base`. {error}"
        ) from None
    start.see_as(settings)
    trained = Trained(checkpoint, config, start)
    with refusing_damaged(checkpoint.path):
        checkpoint.verify()
    template = ChatTemplate(*stored) if (stored := checkpoint.state.get("chat_template")) else None
    choice = chat_format_of(trained, start.tokenizer, start.config)
    start.chat_format(choice, False, settings.added_tokens, settings.template_options, template)
    start.resumed_tensors = tuple(checkpoint.state["tensors"])
    if trained.scores:
        start.separate_pad_token()
    return trained


def _as_exported(trained: Trained[Description], tokenizer_name: str | None) -> Description:
    name, config = str(trained.checkpoint.path), copy.deepcopy(trained.start.config)
    forget_quantization(config)
    text = text_config(config)
    text.vocab_size = max(trained.start.adapter_rows or text.vocab_size, len(trained.start.tokenizer))
    if trained.scores:
        config.num_labels = 1
    tokenizer = load_tokenizer(tokenizer_name, config) if tokenizer_name else copy.deepcopy(trained.start.tokenizer)
    if not tokenizer_name:
        set_template_defaults(tokenizer, trained.config.model, trained.prompting.system)
    known, trains_vision = min(len(tokenizer), text.vocab_size), trained.start.trains_vision
    return Description(name, name, config, tokenizer, known, trained=trained, trains_vision=trains_vision)


def load_tokenizer(
    name: str, config: PreTrainedConfig | None = None, revision: str | None = None
) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, revision=revision, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"No tokenizer loads from `{name}`. Name one with `tokenizer`. ({brief(error)})") from None
    # With no files to read, transformers builds a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"`{name}` has no tokenizer.json. Name a model that has one with `tokenizer`.")
    return tokenizer


def _config(name: str, revision: str | None) -> PreTrainedConfig:
    values, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    if values.get("model_type") != OPEN_ASSISTANT_REWARD_MODEL:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    kept = {key: value for key, value in values.items() if key not in ("model_type", "id2label", "label2id")}
    kept |= {"num_labels": 1, "pooling": values.get("pooling", "last")}
    return AutoConfig.for_model("gpt_neox", **kept)


def optional_file(name: str, file: str, revision: str | None = None) -> str | None:
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def _adapter_config(name: str, revision: str | None) -> dict[str, Any]:
    """Returns the adapter's config, or {} if `name` is a full model."""
    if optional_file(name, "config.json", revision):
        return {}
    adapter = optional_file(name, "adapter_config.json", revision)
    return json.loads(Path(adapter).read_text(encoding="utf-8")) if adapter else {}


def _adapter_shapes(name: str, revision: str | None) -> dict[str, tuple[int, ...]]:
    if path := optional_file(name, "adapter_model.safetensors", revision):
        with safe_open(path, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    else:
        from peft import load_peft_weights

        shapes = {key: value.shape for key, value in load_peft_weights(name, device="cpu", revision=revision).items()}
    return {key.removeprefix("base_model.model."): tuple(shape) for key, shape in shapes.items()}


def _adapter_head(shapes: dict[str, tuple[int, ...]], config: PreTrainedConfig) -> tuple[str, ...]:
    """Returns the non-LoRA weights if there is a scoring head, and sets `config.num_labels` from that head's shape."""
    weights = [key for key in shapes if "lora_" not in key]
    if not (head := next(filter(_SCORING_HEAD.fullmatch, weights), None)):
        return ()
    config.num_labels = shapes[head][0]
    return tuple(weights)


def _adapter_rows(shapes: dict[str, tuple[int, ...]]) -> int | None:
    """People resize the embeddings to their tokenizer, or to a round number, before they add adapters."""
    for key, shape in shapes.items():
        if found := _TOKEN_TABLE.search(key):
            return shape[1] if found[1] == "lora_embedding_A" else shape[0]
    return None
