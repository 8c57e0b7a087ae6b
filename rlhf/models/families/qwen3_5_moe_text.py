"""Qwen3.5's text model with experts, one of them shared."""

from dataclasses import replace

from rlhf.models.families import qwen3_5_text

FAMILY = replace(
    qwen3_5_text.FAMILY,
    layer=lambda config, index: replace(qwen3_5_text.describe(config, index), mlp="experts and shared"),
)
