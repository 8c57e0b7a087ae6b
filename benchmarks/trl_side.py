"""Times TRL on one workload, in TRL's own environment. The last line printed is JSON, with a row per round."""

import argparse
import json
import os
import tempfile
import time

os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")

import peft
import torch
import transformers
import trl
import workloads
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.rows, self.marks, self.steps = [], {}, 0
        self.steps_per_round = 1

    def mark_return(self, module, name, mark):
        """A round's phases are told by helpers that TRL calls once each."""
        function = getattr(module, name)

        def marked(*args, **kwargs):
            result = function(*args, **kwargs)
            self.marks[mark] = time.perf_counter()
            return result

        setattr(module, name, marked)

    def count_step(self, *_):
        self.steps += 1

    def on_train_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        if state.global_step % self.steps_per_round:
            return
        now = time.perf_counter()
        row = {"total": now - self.start}
        if self.marks:
            sampled, scored = self.marks["sampled"], self.marks["scored"]
            row |= {
                "sample": sampled - self.start,
                "score": scored - sampled,
                "update": now - scored,
                "steps": self.steps,
            }
        self.rows.append(row)
        self.start, self.steps = time.perf_counter(), 0


def language_model(name=workloads.POLICY):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def scalar_model(name):
    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, pad_token_id=1, dtype=torch.float32)


def with_pictures(name, rows, folder):
    """The tower and its projector are frozen, as they are on our side."""
    from PIL import Image

    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(name, padding_side="left", **workloads.IMAGE_OPTIONS)
    rows = [row | {"images": [Image.open(os.path.join(folder, path)) for path in row["images"]]} for row in rows]
    return model, processor, rows


def lora_config():
    """The adapters that `all-linear` gives on our side."""
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    rank, alpha = workloads.LORA["r"], workloads.LORA["alpha"]
    return peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", target_parameters=experts)


def ppo_trainer(options, rows, tokenizer, common, stopwatch):
    from trl.experimental import ppo

    stopwatch.mark_return(ppo.ppo_trainer, "batch_generation", "sampled")
    stopwatch.mark_return(ppo.ppo_trainer, "masked_whiten", "scored")
    work = workloads.RL[options.workload]
    tokenizer.padding_side = tokenizer.truncation_side = "left"
    ids = tokenizer([row["prompt"] for row in rows], truncation=True, max_length=workloads.MAX_PROMPT_TOKENS)[
        "input_ids"
    ]
    prompts = Dataset.from_dict({"input_ids": ids})
    config = ppo.PPOConfig(
        **common,
        # With gradient accumulation TRL steps too rarely. This spelling gives one step per `work.batch` rollouts.
        per_device_train_batch_size=work.rollouts,
        num_mini_batches=work.rollouts // work.batch,
        local_rollout_forward_batch_size=work.rollouts,
        total_episodes=work.rollouts * options.rounds,
        num_ppo_epochs=work.epochs,
        response_length=work.new_tokens,
        stop_token_id=tokenizer.convert_tokens_to_ids(work.stop) if work.stop else None,
        temperature=1.0,
        kl_coef=workloads.KL_COEF,
        num_sample_generations=0,
    )
    models = {"model": language_model(), "ref_model": language_model()}
    models |= {"reward_model": scalar_model(options.scorer), "value_model": scalar_model(workloads.SCORER)}
    trainer = ppo.PPOTrainer(
        args=config,
        processing_class=tokenizer,
        train_dataset=prompts,
        eval_dataset=prompts,
        callbacks=[stopwatch],
        **models,
    )
    trainer.optimizer.optimizer.register_step_post_hook(stopwatch.count_step)
    return trainer


def grpo_trainer(options, rows, tokenizer, common, stopwatch):
    work = workloads.RL[options.workload]
    stopwatch.steps_per_round = work.epochs * work.rollouts // work.batch
    if work.chat_model:
        policy, tokenizer = work.chat_model, AutoTokenizer.from_pretrained(work.chat_model)
        rewards, settings = {"reward_funcs": workloads.has_answer}, {"beta": 0.0}
    else:
        prompts = [tokenizer(row["prompt"])["input_ids"][-workloads.MAX_PROMPT_TOKENS :] for row in rows]
        policy, rows = workloads.POLICY, [{"prompt": prompt} for prompt in tokenizer.batch_decode(prompts)]
        rewards = {"reward_funcs": scalar_model(options.scorer), "reward_processing_classes": tokenizer}
        settings = {"beta": workloads.KL_COEF, "generation_kwargs": {"min_new_tokens": work.new_tokens}}
    model, batch = None, work.batch
    if work.prompts == "shapes":
        model, tokenizer, rows = with_pictures(policy, rows, os.path.dirname(options.data))
        # The tower's activations for a larger micro-batch would only cost TRL memory.
        batch, settings = work.group, settings | {"gradient_accumulation_steps": work.batch // work.group}
    config = trl.GRPOConfig(
        **common,
        per_device_train_batch_size=batch,
        generation_batch_size=work.rollouts,
        num_generations=work.group,
        num_iterations=work.epochs,
        max_steps=stopwatch.steps_per_round * options.rounds,
        max_completion_length=work.new_tokens,
        **settings,
    )
    trainer = trl.GRPOTrainer(
        model or language_model(policy),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[stopwatch],
        peft_config=lora_config() if work.lora else None,
        **rewards,
    )
    stopwatch.mark_return(trainer, "_generate", "sampled")
    stopwatch.mark_return(trainer, "_generate_and_score_completions", "scored")
    trainer.create_optimizer().register_step_post_hook(stopwatch.count_step)
    return trainer


def supervised_trainer(options, rows, tokenizer, common, stopwatch):
    common |= {
        "per_device_train_batch_size": workloads.SUPERVISED_BATCH,
        "num_train_epochs": 1,
        "max_length": workloads.SUPERVISED_TOKENS,
    }
    shared = {"processing_class": tokenizer, "train_dataset": Dataset.from_list(rows), "callbacks": [stopwatch]}
    if options.workload == "sft":
        return trl.SFTTrainer(language_model(), trl.SFTConfig(**common), **shared)
    return trl.RewardTrainer(scalar_model(workloads.POLICY), trl.RewardConfig(**common), **shared)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("workload", "data", "scorer", "precision"):
        parser.add_argument(name)
    parser.add_argument("rounds", type=int)
    options = parser.parse_args()
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if options.precision == "bf16" else "no"
    transformers.set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(workloads.POLICY, pad_token="<|padding|>")
    with open(options.data, encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": options.precision == "bf16",
            "gradient_checkpointing": False,
            "learning_rate": workloads.LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "optim": "adamw_torch_fused",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        work = workloads.RL.get(options.workload)
        build = supervised_trainer if not work else grpo_trainer if work.group else ppo_trainer
        build(options, rows, tokenizer, common, stopwatch).train()
    print(json.dumps({"version": trl.__version__, "rows": stopwatch.rows}))


if __name__ == "__main__":
    main()
