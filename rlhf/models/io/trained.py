"""A checkpoint as a model: the weights that its run trained, on top of those that it started from."""

import logging
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema import Config
from rlhf.config.trainers import TRAINERS
from rlhf.data.templates.chat import OPEN_ASSISTANT_TOKENS
from rlhf.errors import InputError
from rlhf.models.io.checkpoint import Checkpoint, state_checksum
from rlhf.models.io.prompting import Prompting

log = logging.getLogger(__name__)

Start = TypeVar("Start")  # describes the model that the run started from


def model_prefix(trainer: str) -> str:
    """Returns the prefix that an engine and a checkpoint add to the model's parameter names."""
    return "language_model.model." if TRAINERS[trainer].samples else "model."


@dataclass
class Trained(Generic[Start]):
    checkpoint: Checkpoint
    config: Config
    start: Start

    @property
    def trainer(self) -> str:
        return self.checkpoint.state["identity"]["trainer"]

    @property
    def scores(self) -> bool:
        return TRAINERS[self.trainer].trains_classifier

    @property
    def prompting(self) -> Prompting:
        return Prompting.of_checkpoint(self.checkpoint, self.config)

    @property
    def weights(self) -> dict[str, str]:
        """Maps the model's parameter names to the checkpoint's tensor names. The critic is not included."""
        prefix = f"weight/{model_prefix(self.trainer)}"
        return {key.removeprefix(prefix): key for key in self.checkpoint.state["tensors"] if key.startswith(prefix)}

    @property
    def fingerprint(self) -> str:
        """Hashes the files, since merged weights would differ between machines in the last bit."""
        state = self.checkpoint.state
        return f"{state['identity']['model.name (its weights)']}{state_checksum(state['files']):08x}"

    @torch.no_grad()
    def load_into(self, model: PreTrainedModel) -> None:
        """`model` must be the starting model, with the same frozen weights and adapters as in the run."""
        checkpoint, weights, base = self.checkpoint, self.weights, self.config.model.name
        if model.fingerprint != checkpoint.state["identity"]["model.name (its weights)"]:
            raise InputError(
                f"{base} does not hold the weights that {checkpoint.path} was trained from. Restore them, "
                "or name them with `rlhf export --base`."
            )
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        ours = {(name, *parameter.shape) for name, parameter in parameters.items()}
        if mismatched := ours ^ {(name, *checkpoint.shape(key)) for name, key in weights.items()}:
            raise InputError(
                f"{checkpoint.path} does not fit {base} at `{min(mismatched)[0]}`. Restore the `model` keys of "
                "its run's config.yaml, and the tokenizer that it was trained with."
            )
        for name, parameter in parameters.items():
            parameter.copy_(checkpoint.tensor(weights[name]))

    def centring_shift(self) -> float:
        """Returns the shift that the run would add to a reward model's scores at export."""
        if "mean_score" not in self.checkpoint.state:
            log.warning("%s holds no mean score, so its scores are not centred on 0.", self.checkpoint.path)
        return -self.checkpoint.state.get("mean_score", 0.0)


def chat_format_of(trained: Trained, tokenizer: PreTrainedTokenizerBase, model: PreTrainedConfig) -> str:
    """Returns the run's chat format. If the data decided it and the checkpoint does not store it, it is inferred."""
    checkpoint, config = trained.checkpoint, trained.config
    choice = checkpoint.state.get("chat_format", config.model.chat_format)
    tokens = {*tokenizer.get_vocab(), *config.model.added_tokens}
    decided = tokenizer.chat_template or "<|prompter|>" in tokens or not tokenizer.eos_token
    if choice != "auto" or decided or model.is_encoder_decoder:
        return choice
    rows = len(tokens | set(OPEN_ASSISTANT_TOKENS))
    if not any((checkpoint.shape(key) or [0])[0] >= rows for key in trained.weights.values()):
        return "plain"  # the tokens of Open-Assistant's format would have trained embeddings
    if TRAINERS[trained.trainer].data == "rm":
        return "open_assistant"
    if (checkpoint.run / "model" / "tokenizer.json").is_file():
        exported = AutoTokenizer.from_pretrained(checkpoint.run / "model", trust_remote_code=False)
        return "open_assistant" if exported.chat_template else "plain"
    from rlhf.data.corpus import Corpus, Source  # the Triton server's environment cannot import pyarrow

    specs = [spec.model_copy(update={"path": checkpoint.locate(spec.path, config)}) for spec in config.datasets]
    try:
        if not specs:
            raise InputError("Its data was given in Python.")
        corpus = Corpus([Source(spec) for spec in specs], TRAINERS[trained.trainer].data)
    except InputError as error:
        raise InputError(
            f"Only its data shows which format {checkpoint.path} was trained in. In {checkpoint.config_source}, set "
            f"`model.chat_format` to open_assistant if that held conversations or replies, and else to plain. {error}"
        ) from None
    return "open_assistant" if corpus.has_conversations else "plain"
