"""Run in TRL's environment: saves its GRPO loss and gradient on one given batch, under each of the given settings."""

import sys

import torch
import transformers
import trl
from datasets import Dataset

policy, cases_file = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(policy, pad_token="<|padding|>")
results = {}
for name, (settings, batch) in torch.load(cases_file).items():
    rows = len(batch["prompt_ids"])
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    config = trl.GRPOConfig("trl", per_device_train_batch_size=rows, num_generations=4, **common, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(policy, dtype=torch.float32)
    prompts = Dataset.from_dict({"prompt": ["?"] * rows})
    trainer = trl.GRPOTrainer(model, lambda completions, **_: [0], config, prompts, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer._compute_loss(model.train(), batch | {"num_items_in_batch": batch["completion_mask"].sum()})
    loss.backward()
    results[name] = loss.item(), {key: parameter.grad for key, parameter in model.named_parameters()}
torch.save(results, "trl.pt")
