# Stack these by name, as in `--configs defaults defaults_rlhf pythia_rlhf oasst_export`. Later ones win.

# Every key already has its default, which `rlhf configs show defaults` lists. Define your own to share settings.
defaults: {}

defaults_rlhf:
  output_dir: runs/rlhf
  seed: 0xa1221f97
  rl: {algorithm: ppo, iterations: 100, rollouts: 64, epochs: 4}
  train: {eval_size: 64}

# Open-Assistant's 12B policy and reward model with its PPO settings. The sizes are those of six ranks.
pythia_rlhf:
  output_dir: runs/pythia_rlhf
  model: {name: OpenAssistant/oasst-sft-4-pythia-12b-epoch-3.5, precision: fp16, chat_format: open_assistant}
  rewards:
    - {model: OpenAssistant/oasst-rm-2.1-pythia-1.4b-epoch-2.5, precision: fp16, append_eos: true}
  sampling: {max_prompt_tokens: 1520, max_new_tokens: 512, top_p: 0.7}
  rl:
    rollouts: 96
    epochs: 4
    kl_coef: 0.1
    kl_target: null
    gamma: 1
    lam: 0.95
    clip_range: 0.4
    value_clip_range: 0.4
    clip_reward: 4
  train: {batch_size: 48}
  optimizer: {lr: 1e-6, betas: [0.9, 0.95], weight_decay: 1e-6}
  memory: {decode_rows: 16, micro_batch_tokens: 4096, gradient_checkpointing: true, offload_reference: true}

# After pythia_rlhf, for GPUs of 40 GB: fewer tokens at once, and the reward model waits in host memory too.
gpu_40gb:
  memory: {decode_rows: 4, micro_batch_tokens: 2048, offload_reference: true, offload_rewards: true}

oasst_export:
  datasets: [{path: OpenAssistant/oasst1, lang: en, val_split: 0.1}]

oasst_df_x1000:
  datasets: [{path: toanbku/oa-df-x1000, val_split: 0.1}]

# After pythia_rlhf, in place of oasst_df_x1000: that job as its user ran it, with one sequence on each of six ranks.
pythia_df:
  output_dir: runs/pythia_df
  model: {name: toanbku/oa-pythia-12b-sft-df}
  datasets: [{path: toanbku/oa-df-x1000, val_split: 0.1, keep_repeats: true}]
  train: {batch_size: 6}

# Goes last: models and sizes for a laptop.
small:
  output_dir: runs/small
  model: {name: EleutherAI/pythia-70m, precision: auto}
  rewards:
    - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, name: sentiment}
  sampling: {max_prompt_tokens: 64, max_new_tokens: 16}
  rl: {iterations: 3, rollouts: 16, epochs: 2}
  train: {batch_size: 8, eval_size: 16, max_tokens: 128}
  memory: {decode_rows: 64, micro_batch_tokens: 1024, gradient_checkpointing: false, offload_reference: false}

sentiment_demo:
  output_dir: runs/sentiment_demo
  model: {name: EleutherAI/pythia-70m}
  datasets: [{path: "builtin:review_openers", val_split: 0.25}]
  rewards:
    - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, weight: 4, name: positive}
  sampling: {max_new_tokens: 16}
  rl: {iterations: 32, rollouts: 32, epochs: 1, kl_coef: 0.1}
  train: {batch_size: 16, eval_size: 256, eval_every: 0, checkpoint_every: 0}
  optimizer: {lr: 8e-6, schedule: linear, final_lr_ratio: 0.2}

# A chat model learns to add. The format earns half as much as the right sum.
math_demo:
  output_dir: runs/math_demo
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  datasets:
    - path: "builtin:additions"
      system: You are a calculator. Reply with only the equation and its result.
      val_split: 0.1
  rewards:
    - {function: "reward_models.rules:final_answer", name: correct}
    - function: "reward_models.rules:regex"
      args: {pattern: '\d+ \+ \d+ = \d+\.?', full_match: true}
      name: format
      weight: 0.5
  sampling: {max_new_tokens: 16}
  rl: {algorithm: grpo, group_size: 8, iterations: 16, rollouts: 64, epochs: 1, kl_coef: 0}
  train: {batch_size: 32, eval_size: 256, eval_every: 0, checkpoint_every: 0}
  optimizer: {schedule: linear, final_lr_ratio: 0.2}

# After math_demo: the same model learns from that run's result, on its own samples. The rewards only measure it.
math_distill:
  output_dir: runs/math_distill
  distill: {teacher: runs/math_demo, on_policy: true}
  rl: {algorithm: distill, iterations: 8}

# After sentiment_demo or any other RL stack.
grpo:
  rl: {algorithm: grpo, group_size: 4}

rloo:
  rl: {algorithm: rloo, group_size: 4}

# After sentiment_demo: an encoder-decoder policy.
seq2seq:
  output_dir: runs/seq2seq
  model: {name: google/flan-t5-small}
  rl: {iterations: 24}
  train: {eval_size: 64}
  optimizer: {lr: 5e-4}

# After an SFT stack, launched on two ranks with configs/ddp.yaml.
pipeline:
  pipeline: {stages: 2, micro_batches: 4}

# The recipe of docs/recipe.md. A classifier stands in for people: it labels pairs, and it judges.
reviews:
  model: {chat_format: plain}
  datasets: [{path: "builtin:review_openers", val_split: 0.25}]
  rewards: [{model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, name: judge}]
  sampling: {max_new_tokens: 32, stop: [".", "!", "\n"]}

reviews_sft:
  output_dir: runs/reviews/sft
  model: {name: EleutherAI/pythia-70m, chat_format: plain}
  datasets: [{path: runs/reviews/texts.jsonl}]
  train: {batch_size: 32, eval_every: 0, checkpoint_every: 0}
  optimizer: {lr: 3e-5, schedule: linear, warmup_steps: 4}

reviews_rm:
  output_dir: runs/reviews/rm
  model: {name: runs/reviews/sft, chat_format: plain}
  datasets: [{path: runs/reviews/pairs.jsonl, val_split: 0.15}]
  rm: {score_l2: 0.01}
  train: {batch_size: 16, epochs: 2, eval_every: 0, checkpoint_every: 0}
  optimizer: {lr: 3e-5, schedule: linear, warmup_steps: 8}

reviews_dpo:
  output_dir: runs/reviews/dpo
  model: {name: runs/reviews/sft, chat_format: plain}
  datasets: [{path: runs/reviews/pairs.jsonl, val_split: 0.15}]
  dpo: {beta: 0.2}
  train: {batch_size: 32, eval_every: 0, checkpoint_every: 11, keep_checkpoints: 4}
  optimizer: {lr: 1e-5, schedule: linear, warmup_steps: 4}

reviews_kto:
  output_dir: runs/reviews/kto
  model: {name: EleutherAI/pythia-70m, chat_format: plain}
  dpo: {loss: kto}
  train: {batch_size: 32, eval_every: 0, checkpoint_every: 0}

# After reviews.
reviews_ppo:
  output_dir: runs/reviews/ppo
  model: {name: runs/reviews/sft}
  rewards:
    - {model: runs/reviews/rm, name: learnt}
    - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, name: judge, use: eval}
  rl: {iterations: 32, rollouts: 32, epochs: 1, kl_coef: 0.1, scale_reward: running}
  train: {batch_size: 16, eval_size: 192, eval_every: 8, checkpoint_every: 0, best_by: judge}
  optimizer: {lr: 8e-6, schedule: linear, final_lr_ratio: 0.2}

# The same chain on real preference data. Each stage reads the folder of the one before.
recipe_sft:
  output_dir: runs/recipe/sft
  model: {name: EleutherAI/pythia-70m}
  train: {batch_size: 16, epochs: 1, max_tokens: 256, eval_every: 0, eval_size: 96, checkpoint_every: 0}
  optimizer: {lr: 3e-5, schedule: linear, warmup_steps: 4}

recipe_rm:
  output_dir: runs/recipe/rm
  model: {name: runs/recipe/sft/model}
  rm: {score_l2: 0.001}
  train: {batch_size: 8, epochs: 1, max_tokens: 192, eval_every: 0, checkpoint_every: 0}
  optimizer: {lr: 1e-5, head_lr: 1e-4, schedule: linear, warmup_steps: 4}

recipe_ppo:
  output_dir: runs/recipe/ppo
  model: {name: runs/recipe/sft/model}
  rewards: [{model: runs/recipe/rm/model}]
  sampling: {max_prompt_tokens: 48, max_new_tokens: 32}
  rl: {iterations: 20, rollouts: 32, epochs: 1, scale_reward: running}
  train: {batch_size: 16, eval_size: 32, eval_every: 0, checkpoint_every: 0}
  optimizer: {lr: 8e-6}

# Small models on Anthropic's harmless pairs, with a fifth held out. The data holds offensive text.
hh_harmless:
  datasets: [{path: Anthropic/hh-rlhf, data_dir: harmless-base, val_split: 0.2}]

rm_small:
  output_dir: runs/rm_small
  model: {name: EleutherAI/pythia-14m}
  train: {batch_size: 16, epochs: 1, max_tokens: 96, eval_every: 0, checkpoint_every: 0}
  optimizer: {lr: 5e-5, head_lr: 5e-4, schedule: linear, warmup_steps: 8, final_lr_ratio: 0.5}

dpo_small:
  output_dir: runs/dpo_small
  model: {name: EleutherAI/pythia-14m}
  dpo: {beta: 0.1}
  train: {batch_size: 16, epochs: 1, max_tokens: 64, eval_every: 0, checkpoint_every: 0}
  optimizer: {lr: 1e-5, schedule: linear, warmup_steps: 8}

distill_small:
  output_dir: runs/distill_small
  model: {name: EleutherAI/pythia-14m}
  distill: {teacher: EleutherAI/pythia-160m, alpha_lm: 0, alpha_kld: 1}
  train: {batch_size: 8, max_steps: 30, max_tokens: 128, eval_every: 0, eval_size: 32, checkpoint_every: 0}
  optimizer: {lr: 5e-5, schedule: linear, warmup_steps: 4}
