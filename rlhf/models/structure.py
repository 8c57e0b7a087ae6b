"""Where a Hugging Face model keeps its sizes, its text model and its blocks."""

import copy

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.models.families import family_of


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns the config with the language model's sizes and token ids, which a multimodal model nests."""
    return config.get_text_config(decoder=True) if config.sub_configs else config


def buildable(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns a copy to build a model from. The pad id is dropped if the embeddings have no row for it yet."""
    config = copy.deepcopy(config)
    text = text_config(config)
    if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
        text.pad_token_id = None
    return config


def output_width(config: PreTrainedConfig) -> int:
    """Returns the size of the last hidden state."""
    return family_of(config).head_width(text_config(config))


def key_width(config: PreTrainedConfig) -> int:
    """Returns the size of a token's keys in one layer, given the text model's config or that layer's own."""
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (getattr(config, "num_key_value_heads", None) or heads) * head_size


def text_body(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the transformer under the head, without any vision or audio parts."""
    return model.get_decoder() if hasattr(model.config, "text_config") else model.base_model


def layer_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """Returns the lists of transformer blocks: one list, or an encoder's and a decoder's."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        outermost = not any(name.startswith(f"{outer}.") for outer in stacks)
        if outermost and isinstance(module, nn.ModuleList) and any(any(block.children()) for block in module):
            stacks[name] = module
    return list(stacks.values())
