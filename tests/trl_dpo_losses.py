"""Run in TRL's environment: saves its DPO loss at each of a few SGD steps on one batch."""

import json
import sys

import torch
import transformers
import trl
from datasets import Dataset

model, data, beta, lr, steps = sys.argv[1:]
pairs = Dataset.from_json(data, cache_dir="cache")
settings = trl.DPOConfig(
    output_dir="trl",
    beta=float(beta),
    optim="sgd",
    learning_rate=float(lr),
    lr_scheduler_type="constant",
    max_grad_norm=0,
    max_steps=int(steps),
    per_device_train_batch_size=len(pairs),
    logging_steps=1,
    use_cpu=True,
    bf16=False,
    save_strategy="no",
    report_to="none",
    model_init_kwargs={"dtype": torch.float32, "attention_dropout": 0.0},  # the one that TRL leaves on
)
tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<|padding|>")
trainer = trl.DPOTrainer(model, args=settings, train_dataset=pairs, processing_class=tokenizer)
trainer.train()
with open("losses.json", "w") as file:
    json.dump([row["loss"] for row in trainer.state.log_history if "loss" in row], file)
