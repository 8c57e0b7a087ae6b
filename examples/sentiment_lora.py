"""Positive film reviews from pythia-70m, training only LoRA adapters. Config keys can follow as flags."""

import sys

import rlhf
from rlhf.config.overrides import parse_flags

lora = {"output_dir": "runs/sentiment_lora", "overwrite": True, "model": {"lora": {"r": 8}}, "optimizer": {"lr": 5e-4}}
result = rlhf.train(["sentiment_demo", lora], overrides=parse_flags(sys.argv[1:]))

inputs = result.tokenizer("The movie was", return_tensors="pt")
print(result.tokenizer.decode(result.model.generate(**inputs, max_new_tokens=16, do_sample=True)[0]))
