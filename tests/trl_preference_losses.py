"""Run in TRL's environment: saves one of its preference losses at each of a few SGD steps on one batch."""

import json
import sys

import torch
import transformers
import trl
from datasets import Dataset
from trl.experimental import cpo, orpo

model, data, loss, beta, lr, steps = sys.argv[1:]
records = Dataset.from_json(data, cache_dir="cache")
Dataset.shuffle = lambda self, *args, **kwargs: self  # KTO takes each record's mismatched reply from the one before it
kind, config, own = {
    "sigmoid": (trl.DPOTrainer, trl.DPOConfig, {}),
    "ipo": (trl.DPOTrainer, trl.DPOConfig, {"loss_type": "ipo"}),
    "simpo": (cpo.CPOTrainer, cpo.CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0}),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}),
    "kto": (trl.KTOTrainer, trl.KTOConfig, {"desirable_weight": 0.75, "undesirable_weight": 1.5}),
}[loss]
settings = config(
    output_dir="trl",
    beta=float(beta),
    optim="sgd",
    learning_rate=float(lr),
    lr_scheduler_type="constant",
    max_grad_norm=0,
    max_steps=int(steps),
    per_device_train_batch_size=len(records),
    logging_steps=1,
    use_cpu=True,
    bf16=False,
    save_strategy="no",
    report_to="none",
    model_init_kwargs={"dtype": torch.float32, "attention_dropout": 0.0},  # the one that TRL leaves on
    **own,
)
tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<|padding|>", bos_token=None)
trainer = kind(model, args=settings, train_dataset=records, processing_class=tokenizer)
trainer.train()
with open("losses.json", "w") as file:
    json.dump([row["loss"] for row in trainer.state.log_history if "loss" in row], file)
