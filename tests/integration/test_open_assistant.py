"""A config folder in Open-Assistant's layout, with its keys, quirks and values, but small models, data and sizes."""

import json
import re
from pathlib import Path

import kit
import pytest

from rlhf.config import load_config
from rlhf.config.dialects.open_assistant import KEYS
from rlhf.config.overrides import parse_flags
from rlhf.errors import InputError

TRAINING = """rng_seed: 0xa1221f97, learning_rate: 1e-5, adam_beta1: 0.9, adam_beta2: 0.95,
  adam_epsilon: 1e-12, weight_decay: 0.00,
  warmup_steps: 600, max_grad_norm: 2.0, num_train_epochs: 1, max_length: 64, per_device_train_batch_size: 2,
  per_device_eval_batch_size: 2, gradient_accumulation_steps: 2, gradient_checkpointing: false, eval_steps: 200,
  save_steps: 1000, save_strategy: steps, save_total_limit: 4, logging_steps: 10, dtype: fp16, freeze_layer: null,
  eval_size: null, cache_dir: .cache, log_dir: base, log_wandb: false, datasets_extra: [], quantization: false,
  seq2seqmodel: false, fuse_gelu: true, verbose: false, use_custom_sampler: false, residual_dropout: 0.0,
  use_flash_attention: false, sort_by_length: false, per_digit_tokens: false, eval_accumulation_steps: null,
  deepspeed_config: configs/zero_config.json"""
FILES = {
    "config.yaml": """
defaults: {TRAINING, output_dir: saved_model, datasets: [webgpt, soda: {input_max_length: 1024}], val_max_length: null,
  loss_fn: CrossEntropyLoss, int8_training: false, poly_eps: 1.0, samples_mixing: false, random_offset_probability: 0.8,
  label_masking: true, use_system_prefix: false, system_prefix: Be brief., use_system_tag: false,
  system_property_dropout: 0.5, system_add_length: false, is_reward_model: false, residual_dropout_lima: false,
  peft_model: false, peft_type: lora, superhot: false, superhot_config: {scale: 4}}
use_system_tag: {use_system_tag: True}
debug: {model_name: POLICY}
trees:
  datasets:
    - oasst_export: {input_file_path: trees.jsonl, lang: "en,de", top_k: 2, val_split: 0.2, max_val_set: 9, fraction: 1}
""",
    "config_rm.yaml": """
defaults_rm: {TRAINING, output_dir: .saved_models_rm, is_reward_model: true, pooling: last, loss_fn: RMLoss,
  score_l2_reg: 0.001, max_replies: 5, metrics: [accuracy, kendalltau]}
use_system_tag: {use_system_tag: True}
""",
    "config_rl.yaml": """
defaults_rlhf: {datasets: [], batch_size: 4, chunk_size: 2, num_rollouts: 16, total_steps: 10000, output_dir: model_rl,
  eval_size: 500, num_eval_prompts: 4, rank_config: null, sft_config: null, debug: false, dtype: fp16}
pythia_rlhf:
  triton_host_rm:
  triton_host_sft:
  rank_config: {is_reward_model: true, model_name: SCORER, cache_dir: .cache, pooling: last, residual_dropout: 0.01,
    use_flash_attention: false, dtype: fp16, batch_size: 8}
  sft_config: {is_reward_model: false, model_name: POLICY, cache_dir: .cache, quantization: false, seq2seqmodel: false,
    freeze_layer: null, num_layers_unfrozen: -1, residual_dropout: 0.2, use_flash_attention: false,
    dtype: fp16, batch_size: 1}
debug_rlhf: {rank_model: a, sft_model: b, sft_config: {freeze_layer: 1}, rank_config: null}
""",
    "ppo_config.yaml": """
train: {seq_length: 48, epochs: 3, total_steps: 10000, batch_size: 1, checkpoint_interval: 100, eval_interval: 500,
  pipeline: PromptPipeline, trainer: CustomPPOTrainer, tracker: wandb, project_name: rlhf}
model: {model_path: null, num_layers_unfrozen: -1}
tokenizer: {tokenizer_path: null, truncation_side: left, padding_side: left}
optimizer: {name: adamw, kwargs: {lr: 1.0e-6, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 1.0e-6}}
scheduler: {name: cosine_annealing, kwargs: {T_max: 10000, eta_min: 1.0e-6}}
method: {name: ppoconfig, num_rollouts: 32, chunk_size: 2, ppo_epochs: 2, init_kl_coef: 0.1, target: 6, horizon: 10000,
  gamma: 1, lam: 0.95, cliprange: 0.4, cliprange_value: 0.4, vf_coef: 1, scale_reward: False, ref_mean: null,
  ref_std: null, cliprange_reward: 4,
  gen_kwargs: {max_new_tokens: 6, top_k: 0, top_p: 0.7, do_sample: True, temperature: 1.0}}
""",
    "accelerate_config.yaml": """
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config: {deepspeed_config_file: /home/author/configs/deepspeed_rl.json, zero3_init_flag: false}
num_machines: 1
""",
    "deepspeed_rl.json": json.dumps(
        {
            "fp16": {"enabled": "true"},
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
            "gradient_accumulation_steps": "8",
            "train_batch_size": "auto",
        }
    ),
    "zero_config.json": json.dumps(
        {
            "fp16": {"enabled": "auto"},
            "zero_optimization": {"stage": 1, "cpu_offload": True},
            "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
            "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": "auto"}},
        }
    ),
}
RL = ["--configs", "defaults", "defaults_rlhf,pythia_rlhf", "trees"]


def node(text, role, *replies, **fields):
    return {"message_id": text, "text": text, "role": role, "lang": "en", "replies": list(replies), **fields}


@pytest.fixture(autouse=True)
def folder(tiny):
    for name in ("configs", ".cache"):
        Path(name).mkdir()
    for name, text in FILES.items():
        Path("configs", name).write_text(
            text.replace("TRAINING", TRAINING).replace("POLICY", tiny()).replace("SCORER", tiny(labels=1))
        )
    roots = [
        node(prompt, "prompter", node("good", "assistant", rank=0), node("bad", "assistant", rank=1))
        for prompt in kit.PROMPTS[:20]
    ]
    kit.write_lines(Path(".cache/trees.jsonl"), [{"tree_state": "ready_for_export", "prompt": root} for root in roots])


def test_all_three_trainers_run(cli, caplog):
    cli("rl", *RL, "--local_rank", -1, "--rng_seed", 5, "--wandb-entity", "me")
    assert kit.read_lines("model_rl/metrics.jsonl")[-1]["step"] == 24
    config = load_config(["model_rl/config.yaml"])
    assert (config.seed, config.rl.kl_coef, config.rl.kl_target, config.rl.clip_reward, config.sampling.top_p) == (
        5,
        0.1,
        None,
        4,
        0.7,
    )
    assert caplog.text.count("Open-Assistant keys have no effect") == 1 and "random_offset_probability" in caplog.text
    assert "fp16, which does not suit a CPU" in caplog.text
    cli(
        "sft",
        "--configs",
        "debug",
        "trees",
        "--no-deepspeed",
        "--show_dataset_stats",
        "--gradient_checkpointing",
        "yes",
        "--peft_model",
    )
    cli("sft", "--configs", "debug", "trees", "--peft_model", "--resume_from_checkpoint", "--num_train_epochs", 2)
    cli("rm", "--configs", "defaults_rm", "trees", "--model_name", "saved_model/model", "--no-log_wandb")
    assert "eval/kendall_tau" in kit.read_lines(".saved_models_rm/metrics.jsonl")[-1]


def test_its_launcher_files(launch):
    file = Path("configs/accelerate_config.yaml")
    command = [file, kit.ROOT / "trainer_rl.py", *RL, "--batch_size", 1, "--total_steps", 48]
    assert "Change `deepspeed_config_file`" in launch(*command, status=1)
    file.write_text(file.read_text().replace("/home/author/", ""))
    assert "ZeRO-2 with DeepSpeedCPUAdam" in launch(*command)
    config = load_config(["model_rl/config.yaml"])
    assert (config.train.batch_size, config.rl.rollouts, kit.read_lines("model_rl/metrics.jsonl")[-1]["step"]) == (
        16,
        32,
        6,
    )


@pytest.mark.long
def test_sft_under_the_deepspeed_launcher(tmp_path):
    command = [
        kit.BIN / "deepspeed",
        "--num_accelerators",
        1,
        "--master_port",
        kit.free_port(),
        kit.ROOT / "trainer_sft.py",
        "--configs",
        "debug",
        "trees",
        "--deepspeed",
    ]
    assert "ZeRO-1 with DeepSpeedCPUAdam" in kit.run(command, cwd=tmp_path)


def test_sections_merge_shallowly_and_the_environment_names_triton(monkeypatch):
    monkeypatch.setenv("TRITON_HOST_RM", "localhost:8002/rm")
    monkeypatch.setenv("TRITON_HOST_REF", "localhost:8005/sft")
    config = load_config([*RL[1:], "debug_rlhf"], {"rl.iterations": 7})
    assert (config.model.name, config.model.frozen_layers, config.rl.iterations) == ("b", 1, 7)
    assert (config.rewards[0].triton, config.rewards[0].tokenizer, config.rl.reference_triton) == (
        "localhost:8002/rm",
        "a",
        "localhost:8005/sft",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("debug", "no built-in data set `webgpt`. Give its Hub id"),
        ("debug,trees,use_system_tag", "`use_system_tag` is True, which is not supported"),
        ("debug,trees --loss_fn Poly", "`loss_fn` is `Poly`"),
        ("debug,trees --label_masking false", "`label_masking`"),
        ("debug,trees --learning_rte 1", "Did you mean `learning_rate`"),
        ("debug,trees --max_length long", "`max_length` should be an integer"),
    ],
)
def test_refusals(arguments, message):
    names, *flags = arguments.split()
    with pytest.raises(InputError, match=message):
        load_config([names], parse_flags(flags), trainer="sft")


def test_oasst_from_the_hub_is_read_with_its_validation_split():
    Path("configs/hub.yaml").write_text("from_hub: {datasets: [oasst_export: {lang: de}]}")
    (hub,), (file,) = (load_config(["debug", name], trainer="sft").datasets for name in ("from_hub", "trees"))
    assert (hub.path, hub.split, file.split) == ("OpenAssistant/oasst1", "train+validation", None)


def test_show_converts_it_to_a_native_config(cli):
    printed = cli("configs", "show", *RL[1:])
    assert re.search(r"clip_range: 0.4 +# configs/ppo_config.yaml, line \d+: `method.cliprange`", printed)
    Path("native.yaml").write_text(printed[: printed.index("warning:")])
    assert load_config(["native.yaml"]) == load_config(RL[1:])


def test_every_key_is_in_the_fixture_and_in_the_docs():
    flags = {"deepspeed", "wandb_entity", "resume_from_checkpoint", "show_dataset_stats"}
    assert {key for key in KEYS if f"{key}:" not in TRAINING + "".join(FILES.values())} == flags
    assert [key for key in KEYS if f"`{key}`" not in (kit.ROOT / "docs/migrating.md").read_text()] == []
