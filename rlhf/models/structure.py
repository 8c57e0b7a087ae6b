"""Where a Hugging Face model keeps its sizes, its text model and its blocks."""

import copy
import functools
import inspect
import re

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.models.families import Layer, family_of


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


def layer_kinds(config: PreTrainedConfig) -> list[Layer]:
    """Describes each layer of the text model."""
    text = text_config(config)
    return [family_of(config).layer(text, index) for index in range(text.num_hidden_layers)]


def has_experts(config: PreTrainedConfig) -> bool:
    """Whether its family's file describes routed experts."""
    return any(layer.mlp != "dense" for layer in layer_kinds(config))


def state_bytes(config: PreTrainedConfig) -> int:
    """Returns the size of one sequence's recurrent state."""
    return 4 * sum(layer.state for layer in layer_kinds(config))


def language_model_loader(config: PreTrainedConfig) -> str:
    """Returns the name of the Auto class that loads it. Some multimodal models load only with their wrapper."""
    if config.is_encoder_decoder:
        return "AutoModelForSeq2SeqLM"
    is_wrapped = hasattr(config, "text_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    needs_wrapper = is_wrapped and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return "AutoModelForImageTextToText" if needs_wrapper else "AutoModelForCausalLM"


def loads_without_wrapper(config: PreTrainedConfig) -> bool:
    """Whether transformers loads only the text model of this multimodal one as a language model, as of Qwen3.5."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return bool(config.sub_configs and causal and causal.config_class is type(text_config(config)))


def text_body(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the transformer under the head, without any vision or audio parts."""
    return model.get_decoder() if hasattr(model.config, "text_config") else model.base_model


def non_text_parts(model: PreTrainedModel) -> list[nn.Module]:
    """Returns the parts that text never reaches, such as a vision tower."""
    body = text_body(model)
    return [] if body is model.base_model else [part for part in model.base_model.children() if part is not body]


def vision_parts(model: PreTrainedModel) -> list[nn.Module]:
    """Returns the vision tower, and what projects its output for the text model."""
    others = non_text_parts(model)
    return [part for name, part in model.base_model.named_children() if part in others and "audio" not in name]


def layer_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """Returns the lists of transformer blocks: one list, or an encoder's and a decoder's."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        outermost = not any(name.startswith(f"{outer}.") for outer in stacks)
        if outermost and isinstance(module, nn.ModuleList) and any(any(block.children()) for block in module):
            stacks[name] = module
    return list(stacks.values())


def expert_stacks(module: nn.Module) -> tuple[str, ...]:
    """If the module holds experts in transformers' common form, returns the names of its two stacked weights."""
    if not hasattr(module, "is_concatenated") or getattr(module, "has_post_expert_norm", False):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def read_directly(module: nn.Module) -> list[nn.Module]:
    """Returns the children whose weight the module's own code reads without calling them, as Mamba's does."""
    names = _weights_read_by(type(module))  # type: ignore[arg-type]
    # A convolution may be handed to a helper function, which reads its weight.
    return [child for name, child in module.named_children() if name in names or isinstance(child, nn.Conv1d)]


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """Only the source shows this, since a forward pass takes just one of its branches."""
    if not _is_a_models_own(kind):
        return set()
    methods = (method for name, method in inspect.getmembers(kind, inspect.isfunction) if name in vars(kind))
    sources = (inspect.getsource(method) for method in methods if "init" not in method.__name__)
    return {name for source in sources for name in re.findall(r"self\.(\w+)\.weight\b(?!\.device)", source)}


def block_matmuls(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns the blocks' weights that only our own matmuls read, each as its module and its name there.

    These can be stored in a smaller form. Routers are left out, since rounding changes their choices.
    """
    found: list[tuple[nn.Module, str]] = []
    for stack in layer_stacks(model):
        exposed = {child for module in stack.modules() for child in read_directly(module)}
        for path, module in stack.named_modules():
            found += [(module, name) for name in expert_stacks(module)]
            is_ordinary = isinstance(module, nn.Linear | Conv1D) and not _is_a_models_own(type(module))
            if is_ordinary and module not in exposed and not re.search(r"router|[._]gate$", path):
                found.append((module, "weight"))
    return found


def _is_a_models_own(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")
