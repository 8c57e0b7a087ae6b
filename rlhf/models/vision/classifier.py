"""A sequence classifier for the vision families that have none in transformers, which is most of them."""

import functools
from typing import Any

import transformers
from transformers import PreTrainedModel


@functools.cache
def vision_classifier_class(model_type: str) -> type[PreTrainedModel]:
    """Builds it as transformers builds its own, so that the few lines in a model's card can load its weights."""
    from transformers import conversion_mapping
    from transformers.modeling_layers import GenericForSequenceClassification

    config_class = transformers.CONFIG_MAPPING[model_type]
    body = transformers.MODEL_MAPPING[config_class]
    name = f"{body.__name__.removesuffix('Model')}ForSequenceClassification"
    # A language model's files may have older names for its weights, which transformers looks up by its class.
    generator = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]
    if renamings := conversion_mapping.get_checkpoint_conversion_mapping(generator.__name__):
        conversion_mapping.register_checkpoint_conversion_mapping(name, renamings, overwrite=True)

    def from_pretrained(cls: Any, *arguments: Any, **options: Any) -> Any:
        loaded = super(cls, cls).from_pretrained(*arguments, **options)
        (loaded[0] if isinstance(loaded, tuple) else loaded)._weight_conversions = []  # it is saved under today's names
        return loaded

    members = {
        "__module__": body.__module__,  # transformers reads that file to see which attention the class takes
        "from_pretrained": classmethod(from_pretrained),
        "from_config": classmethod(lambda cls, config, **options: cls._from_config(config, **options)),
    }
    return type(name, (GenericForSequenceClassification, body.__base__), members)
