"""Checks and builds PPO's critic, which is a value head on the policy or a reward model of its own."""

from dataclasses import replace
from functools import cached_property

from rlhf.config.schema import Config, Model
from rlhf.errors import InputError
from rlhf.jobs.preflight.images import check_reads_same_images
from rlhf.models.io import loading
from rlhf.models.io.descriptions import Description, describe
from rlhf.models.scalar import ScalarModel
from rlhf.models.structure import non_text_parts, output_width
from rlhf.models.value_head import ValueHead
from rlhf.models.weights import tuning
from rlhf.models.weights.precision import Precision
from rlhf.training.model_size import Size


class CriticSource:
    """It loads no weights until `build`."""

    def __init__(self, config: Config, policy: Description) -> None:
        self.name, self.is_used, self.policy = config.rl.critic, config.rl.objective.uses_critic, policy
        self._image_options = config.model.image_options

    @cached_property
    def description(self) -> Description:
        assert self.name
        return replace(describe(self.name), image_options=self._image_options)

    @property
    def context(self) -> int | None:
        return self.description.context if self.name else None

    @property
    def parameters(self) -> int:
        if not self.is_used:
            return 0
        if self.name:
            return Size.of(self.description.config, Model(), has_head=False).total
        return sum(weight.numel() for weight in self._value_head().parameters())

    def check(self, has_images: bool) -> None:
        if not self.name:
            return
        if self.description.tokens_unlike(self.policy.tokenizer):
            raise InputError(
                f"`rl.critic` {self.name} has another vocabulary than the policy, whose tokens it must read. Use a "
                "reward model that was trained from the same base, or unset it."
            )
        if self.description.config.num_labels != 1:
            raise InputError(f"`rl.critic` {self.name} must be a reward model with one score.")
        if has_images:
            check_reads_same_images(self.description, self.policy, "critic")

    def build(self, precision: Precision, checkpoints_layers: bool) -> ValueHead | ScalarModel | None:
        if not self.is_used:
            return None
        critic = self._reward_model(precision, checkpoints_layers) if self.name else self._value_head()
        loading.cast_weights(critic, precision.weight_dtype)
        return critic

    def _reward_model(self, precision: Precision, checkpoints_layers: bool) -> ScalarModel:
        model = loading.load_classifier(self.description, precision.weight_dtype)
        for part in non_text_parts(model):
            part.requires_grad_(False)
        if checkpoints_layers:
            tuning.use_gradient_checkpointing(model)
        return loading.as_scalar_model(model, precision)

    def _value_head(self) -> ValueHead:
        return ValueHead(output_width(self.policy.config), len(self.policy.tokenizer))
