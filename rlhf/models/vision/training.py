"""A vision tower that trains with the language model, under `model.train_vision`."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.models.structure import vision_parts
from rlhf.models.vision.tower import Tower, image_features
from rlhf.types import Image


class TrainedTower(Tower):
    """A pass with gradients computes the features anew. The others share them until the weights change."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model.tower.processor, lambda dtypes: model)
        self.adopt(model)
        self._weights = [weight for part in vision_parts(model) for weight in part.parameters()]
        self._zero: Tensor | None = None
        model.get_input_embeddings().register_forward_pre_hook(self._touch)
        model.get_input_embeddings().register_forward_hook(self._add_zero)

    def features(self, image: Image, device: torch.device) -> Tensor:
        if torch.is_grad_enabled():
            self._touch()
            return image_features(self._body, self.processor.pixels(image), device)
        return super().features(image, device)

    def forget(self) -> None:
        with self._lock:
            self._cache.clear()

    def _touch(self, *_: object) -> None:
        """Starts a pass with a zero that depends on every weight, so that a rank with no image has their gradients too.

        Autograd runs the earliest operations last, so the gradients also finish in one order, as ZeRO needs.
        """
        if torch.is_grad_enabled() and self._zero is None:
            self._zero = 0 * torch.stack([weight.flatten()[0].float() for weight in self._weights]).sum()

    def _add_zero(self, module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
        zero, self._zero = self._zero, None
        return embeddings if zero is None else embeddings + zero.to(embeddings.dtype)


def trained_towers(model: nn.Module) -> list[TrainedTower]:
    return [tower for module in model.modules() if isinstance(tower := vars(module).get("tower"), TrainedTower)]
