"""Which weights train (all, the top layers, or LoRA), and the frozen reference that follows from that."""

import copy
import functools
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlhf.backends.modules import FunctionCtx
from rlhf.config.lora import Lora
from rlhf.config.schema import Model
from rlhf.errors import InputError, brief
from rlhf.models.families import family_of
from rlhf.models.layers.quantization import import_peft, showing_shapes
from rlhf.models.structure import layer_stacks, non_text_parts, read_directly, text_body, text_config, vision_parts

if TYPE_CHECKING:
    from peft import PeftModel

Module = TypeVar("Module", bound=nn.Module)
LayerOutput = Tensor | tuple[Tensor, ...]


def freeze(model: PreTrainedModel, settings: Model, has_new_tokens: bool) -> None:
    """Freezes what `settings` does not train. New tokens need their embeddings, and a classifier its head."""
    for part in non_text_parts(model):
        part.requires_grad_(False)
    if settings.lora:
        model.base_model.requires_grad_(False)
        if head := model.get_output_embeddings():
            head.requires_grad_(False)
        for module in matching(model, settings.lora.modules_to_save):
            module.requires_grad_(True)
    elif (top := settings.top_layers(len(stack := layer_stacks(text_body(model))[-1]))) is not None:
        model.base_model.requires_grad_(False)
        children = list(next(module for module in model.modules() if stack in module.children()).children())
        final_norms = [child for child in children[children.index(stack) :] if "Norm" in type(child).__name__]
        for module in [*stack[len(stack) - top :], *final_norms]:
            module.requires_grad_(True)
    for part in vision_parts(model) if settings.train_vision else ():
        part.requires_grad_(True)
    if has_new_tokens:
        for module in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
            module.requires_grad_(True)


def matching(model: nn.Module, wanted: str | list[str] | None) -> list[nn.Module]:
    """As in peft, a string is a pattern for a module's full name, and a list holds the ends of names."""
    if isinstance(wanted, str):
        return [module for name, module in model.named_modules() if re.fullmatch(wanted, name)]
    ends = tuple(f".{name}" for name in wanted or ())
    return [module for name, module in model.named_modules(remove_duplicate=False) if f".{name}".endswith(ends)]


def frozen_copy(model: Module, share: bool, device: torch.device | None = None) -> Module:
    """Returns a frozen copy. With `share`, only trainable weights are copied, so under LoRA it costs almost nothing."""
    memo: dict[int, nn.Parameter] = {
        id(parameter): parameter
        if share and not parameter.requires_grad
        else nn.Parameter(parameter.detach().to(device, copy=True), requires_grad=False)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, memo)


def add_lora(model: PreTrainedModel, lora: Lora, settings: Model, resumed: Collection[str] = ()) -> "PeftModel":
    """Puts adapters into `model` in place, and returns peft's wrapper, which exports them.

    `resumed` names a checkpoint's tensors. A resumed encoder-decoder keeps its adapters in the layers that had them.
    """
    peft = import_peft()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    *encoders, stack = layer_stacks(text_body(model))
    top = settings.top_layers(len(stack))
    frozen = {*non_text_parts(model), *([] if top is None else [*encoders, *stack[: len(stack) - top]])}
    if resumed and encoders and top is not None:
        leaves = {name: module for name, module in model.named_modules() if not any(module.children())}
        frozen = {module for name, module in leaves.items() if not any(f".{name}.lora_" in key for key in resumed)}
    # Some routers are linear layers that also return their choice, which an adapter cannot add to.
    frozen |= {part for part in model.modules() if isinstance(part, nn.Linear) and "Router" in type(part).__name__}
    # A Mamba layer reads some projections' weights itself, which would bypass their adapters. peft refuses `out_proj`.
    mixers = [module for module in model.modules() if hasattr(module, "ssm_state_size") and hasattr(module, "out_proj")]
    bypassed = {child for mixer in mixers for child in (*read_directly(mixer), mixer.out_proj)}
    names = {module: name for name, module in model.named_modules()}
    frozen |= {module for module in bypassed if not any(f".{names[module]}.lora_" in key for key in resumed)}
    frozen |= {*matching(model, lora.exclude_modules), *matching(model, lora.modules_to_save)}
    if (chosen := lora.layers_to_transform) is not None:
        numbers = chosen if isinstance(chosen, list) else [chosen]
        if max(numbers, default=len(stack)) >= len(stack):
            raise InputError(f"`model.lora.layers_to_transform` should name layers from 0 to {len(stack) - 1}.")
        frozen |= {layer for own in (*encoders, stack) for number, layer in enumerate(own) if number not in numbers}
    paths = [re.escape(name) for name, module in model.named_modules() if module in frozen]
    adapters = peft.LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        target_modules=None if lora.target_modules == "peft_default" else lora.target_modules,
        target_parameters=_expert_targets(model, lora, resumed) or None,
        exclude_modules=rf"({'|'.join(paths)})(\..*)?" if paths else None,
        use_rslora=lora.use_rslora,
        rank_pattern=dict(lora.rank_pattern),
        alpha_pattern=dict(lora.alpha_pattern),
        init_lora_weights=lora.init_lora_weights,
        fan_in_fan_out=family_of(model.config).transposed_weights,
    )
    try:
        with showing_shapes(model):
            wrapper = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    except ValueError as error:
        raise InputError(f"`model.lora` does not fit this model; check `target_modules`. ({brief(error)})") from None
    for module in frozen:
        module.requires_grad_(False)  # peft adapts stacked experts even where it is told not to
    excluded = {part for module in frozen for part in module.modules()}
    for layer in (each for each in model.modules() if hasattr(each, "lora_A") and each.get_base_layer() in excluded):
        layer.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_(True)
    model.eval()
    return wrapper


def _expert_targets(model: PreTrainedModel, lora: Lora, resumed: Collection[str]) -> list[str]:
    """Stacked experts are parameters rather than modules, and peft finds them by itself only in some families."""
    wanted = lora.target_parameters or lora.target_modules
    stacked = [name for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
    if not stacked or wanted == "peft_default" or (resumed and not any(".experts." in key for key in resumed)):
        return []  # a run of release 0.1 may have had no adapters there
    if isinstance(wanted, str):
        stacked = [name for name in stacked if wanted == "all-linear" or re.fullmatch(wanted, name)]
    else:
        stacked = [name for name in stacked if any(f".{name}".endswith(f".{target}") for target in wanted)]
    return sorted({name[name.index("experts.") :] for name in stacked})


def merge_adapters(wrapper: "PeftModel") -> PreTrainedModel:
    """Returns the plain model with the adapters merged in. An adapter on a tied weight unties it."""
    model = wrapper.get_base_model()
    holders: dict[Tensor, list[nn.Module]] = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Linear):
            holders.setdefault(module.weight, []).append(module)
    adapted = {module.base_layer for module in model.modules() if hasattr(module, "base_layer")}
    for weight, modules in holders.items():
        if len(modules) > 1 and adapted.intersection(modules):
            for module in modules[1:]:
                module.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
            model.config.tie_word_embeddings = text_config(model.config).tie_word_embeddings = False
    return wrapper.merge_and_unload()


def use_gradient_checkpointing(model: nn.Module) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on as well."""
    checkpoint_layers(text_body(model))


def checkpoint_layers(part: nn.Module) -> None:
    for layer in (layer for stack in layer_stacks(part) for layer in stack):
        layer.forward = functools.partial(_checkpointed, layer)


def _checkpointed(layer: nn.Module, *args: object, **kwargs: object) -> LayerOutput:
    forward = functools.partial(type(layer).forward, layer, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    return checkpoint(lambda *inputs: _with_saved_end(forward(*inputs)), *args, use_reentrant=False)


def _with_saved_end(output: LayerOutput) -> LayerOutput:
    return _SavedEnd.apply(output) if isinstance(output, Tensor) else (_SavedEnd.apply(output[0]), *output[1:])


class _SavedEnd(torch.autograd.Function):
    """Makes a layer's backward pass begin by recomputing the entire layer.

    Otherwise the recomputed span would depend on the batch, and ZeRO-3's ranks would gather different weights.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, hidden: Tensor) -> Tensor:
        ctx.save_for_backward(torch.empty(0))
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return gradient
