"""The system message and stop strings of a run, which become the defaults of its exported model."""

from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedTokenizerBase

from rlhf.config.schema import Config, Model
from rlhf.config.trainers import TRAINERS
from rlhf.models.io.checkpoint import Checkpoint
from rlhf.types import Json

_FROM_A_RUN = "stop_strings_from_training"  # a key of the generation config


class Prompting(NamedTuple):
    system: str | None = None  # the system message that all the training records had
    stop: list[str] | None = None  # None if the run sampled nothing

    @classmethod
    def of(cls, config: Config, trainer: str, system: str | None) -> "Prompting":
        return cls(system, list(config.sampling.stop) if TRAINERS[trainer].samples else None)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, config: Config) -> "Prompting":
        # Release 0.1 did not store the records' system message, so fall back to the config's.
        systems = {spec.system for spec in config.datasets if spec.use != "eval"}
        system = checkpoint.state.get("system", systems.pop() if len(systems) == 1 else None)
        return cls.of(config, checkpoint.state["identity"]["trainer"], system)

    def set_stops(self, generation: GenerationConfig) -> None:
        """Sets the stop strings. Training on replies teaches a model to end them, so it drops an earlier run's."""
        if vars(generation).pop(_FROM_A_RUN, False) or self.stop is not None:
            generation.stop_strings = self.stop or None
        if self.stop:
            # transformers ignores custom keys in a file that is marked as derived from the model's config.
            vars(generation).update({_FROM_A_RUN: True, "_from_model_config": False})


def set_template_defaults(tokenizer: PreTrainedTokenizerBase, settings: Model, system: str | None) -> None:
    """Writes the options and the system message into the chat template, as defaults that a caller can override."""
    if not (template := tokenizer.chat_template) or settings.chat_format in ("plain", "raw"):
        return
    start = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}"
        for name, value in settings.template_options.items()
        if name.isidentifier()
    )
    if system:
        message = _literal({"role": "system", "content": system})
        has_none = "not messages or messages[0]['role'] not in ('system', 'developer')"
        start += f"{{% if {has_none} %}}{{% set messages = [{message}] + messages | list %}}{{% endif %}}"
    # Jinja drops one newline after a block, so add one to protect the template's own first character.
    start += "\n" if start else ""
    named = template if isinstance(template, dict) else {"": template}
    named = {name: text if text.startswith(start) else start + text for name, text in named.items()}
    tokenizer.chat_template = named.get("", named)


def _literal(value: Json) -> str:
    """Returns a Jinja literal. Strings are escaped, so that nothing in them is read as template syntax."""
    if isinstance(value, str):
        return "'" + "".join(f"\\x{ord(c):02x}" if c in "\\'{}%<[" or c < " " else c for c in value) + "'"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return repr(value).lower()
