"""The checks of a model and its chat format against the config. They need no weights."""

import logging

from rlhf.config.schema import Config
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, Problems
from rlhf.models.io.descriptions import Description
from rlhf.models.layers.balancing import balancing_coef
from rlhf.models.structure import text_config
from rlhf.reporting import hub

log = logging.getLogger(__name__)


def check_model(
    config: Config, description: Description, is_classifier: bool, is_main: bool, problems: Problems
) -> None:
    settings, text = config.model, text_config(description.config)
    tokens, rows = len(description.tokenizer), description.adapter_rows or text.vocab_size
    if getattr(text, "output_router_logits", False) and not balancing_coef(text):
        log.warning("The config of %s gives no usable balancing loss, so none is added.", settings.name)
    if not settings.random_init and not 0.9 * rows - 128 <= tokens <= 1.01 * rows + 128:
        problems.add(
            f"The tokenizer has {tokens:,} tokens and {settings.name} {rows:,} embeddings, so they do not belong "
            "together. Check `model.tokenizer`."
        )
    exports_adapter = settings.lora and settings.lora.export == "adapter"
    if exports_adapter and (description.is_adapter or description.trained or is_classifier or settings.random_init):
        problems.add(
            "This model cannot be exported as an adapter on a base that others can load. Use `export: merged`."
        )
    if exports_adapter and config.hub.repo and is_main:
        with problems.collect():
            hub.check_base_survives(config.hub.repo, description.base)


def check_chat_format(config: Config, description: Description, chat: ChatFormat) -> None:
    if chat.name == "plain" and chat.tokenizer.chat_template:
        log.warning(
            "This run leaves out the chat template of %s, which the result still carries. Give later stages "
            "`model.chat_format: plain` too.",
            config.model.name,
        )
    lora, text = config.model.lora, text_config(description.config)
    has_tables = getattr(text, "hidden_size_per_layer_input", 0)
    if lora and lora.export == "adapter" and has_tables and len(chat.tokenizer) > text.vocab_size:
        raise InputError(
            f"This run adds tokens to {description.name}, and an adapter cannot hold their embeddings for "
            "each layer. Use `model.lora.export: merged`."
        )
