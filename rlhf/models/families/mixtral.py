"""Mixtral: Mistral with experts."""

from dataclasses import replace

from rlhf.models.families import mistral, windowed_layer

FAMILY = replace(mistral.FAMILY, layer=lambda config, index: replace(windowed_layer(config, index), mlp="experts"))
