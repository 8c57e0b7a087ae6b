"""What can be known about a model without its weights: its config and its tokenizer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

from rlhf.data.chat import ChatFormat, Seq2SeqFormat, add_control_tokens
from rlhf.errors import InputError, brief

OPEN_ASSISTANT_REWARD_MODEL = "gpt_neox_reward_model"


@dataclass
class Description:
    name: str
    base: str  # where the weights are: `name`, or the model under it if `name` is an adapter
    config: Any
    tokenizer: Any
    known_tokens: int  # how many the weights were trained with; the run may add more to `tokenizer`
    turn_end_ids: tuple[int, ...] = ()  # what ends the assistant's turn in the format that `chat_format` chose

    @property
    def has_new_tokens(self) -> bool:
        return len(self.tokenizer) > self.known_tokens

    @property
    def is_adapter(self) -> bool:
        return self.base != self.name

    @property
    def context(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def chat_format(
        self,
        choice: str,
        has_conversations: bool,
        added_tokens: Sequence[str] = (),
        template_options: Mapping[str, Any] | None = None,
    ) -> ChatFormat:
        """May add tokens to `tokenizer`, so it must come before the weights load."""
        add_control_tokens(self.tokenizer, added_tokens)
        if self.config.is_encoder_decoder:
            return Seq2SeqFormat(self.tokenizer, "raw" if choice == "raw" else "plain", added_tokens=added_tokens)
        chat = ChatFormat(self.tokenizer, choice, has_conversations, added_tokens, template_options)
        self.turn_end_ids = chat.end_ids(self.end_ids)
        return chat

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Every token that ends a response."""
        try:
            listed = GenerationConfig.from_pretrained(self.base).eos_token_id
        except OSError:
            listed = None
        ids = {self.tokenizer.eos_token_id, *self.turn_end_ids, *(listed if isinstance(listed, list) else [listed])}
        return tuple(sorted(index for index in ids if index is not None and index < len(self.tokenizer)))


def describe(name: str, tokenizer_name: str | None = None) -> Description:
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if (Path(name) / "model" / "tokenizer.json").is_file():
        name = str(Path(name) / "model")  # a run folder stands for its result
    try:
        base = _adapter_base(name) or name
        config = _config(base)
    except Exception as error:  # transformers and the Hub client share no error type
        raise InputError(
            f"The model `{name}` was not found, or is not one that transformers loads without remote code. Give a "
            f"folder with a config.json, or a Hub id that your login (`hf auth login`) can read. ({brief(error)})"
        ) from None
    has_own = base == name or optional_file(name, "tokenizer_config.json")
    tokenizer = load_tokenizer(tokenizer_name or (name if has_own else base), config)
    return Description(
        name, base, config, tokenizer, len(tokenizer) if base != name else min(len(tokenizer), config.vocab_size)
    )


def load_tokenizer(name: str, config: Any = None) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"No tokenizer loads from `{name}`. Name one with `tokenizer`. ({brief(error)})") from None
    # With no files to read, transformers builds a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"`{name}` has no tokenizer.json. Name a model that has one with `tokenizer`.")
    return tokenizer


def _config(name: str) -> Any:
    values, _ = PreTrainedConfig.get_config_dict(name)
    if values.get("model_type") != OPEN_ASSISTANT_REWARD_MODEL:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    kept = {key: value for key, value in values.items() if key not in ("model_type", "id2label", "label2id")}
    kept |= {"num_labels": 1, "pooling": values.get("pooling", "last")}
    return AutoConfig.for_model("gpt_neox", **kept)


def optional_file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _adapter_base(name: str) -> str | None:
    if optional_file(name, "config.json") or not (adapter := optional_file(name, "adapter_config.json")):
        return None
    return json.loads(Path(adapter).read_text(encoding="utf-8"))["base_model_name_or_path"]
