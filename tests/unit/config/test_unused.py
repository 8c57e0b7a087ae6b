import pytest

from rlhf.config import load_config
from rlhf.config.unused import unused_keys

GRPO, SGD = {"rl.algorithm": "grpo"}, {"optimizer.name": "sgd"}
PTX, MODEL = {"rl.ptx.datasets": ["a.txt"]}, {"rewards": [{"model": "a/b"}]}


@pytest.mark.parametrize(
    ("key", "value", "unused_in", "used_in"),
    [
        ("dpo.beta", 0.5, ("sft", {}), ("dpo", {})),
        ("sft.label_smoothing", 0.1, ("distill", {}), ("sft", {})),
        ("rm.score_l2", 0.1, ("dpo", {}), ("rm", {})),
        ("rm.max_replies", 2, ("sft", {}), ("dpo", {})),
        ("distill.teacher", "a/b", ("sft", {}), ("distill", {})),
        ("distill.temperature", 2, ("distill", {"distill.alpha_kld": 0}), ("distill", {})),
        ("rewards", [{"model": "a/b"}], ("dpo", {}), ("rl", {})),
        ("sampling.top_p", 0.5, ("rm", {}), ("rl", {})),
        ("evaluation.greedy", True, ("dpo", {}), ("rl", {})),
        ("evaluation.top_p", 0.5, ("rl", {"evaluation.greedy": True}), ("rl", {})),
        ("guards.max_kl", None, ("sft", {}), ("rl", {})),
        ("rl.lam", 0.9, ("rl", GRPO), ("rl", {})),
        ("rl.group_size", 8, ("rl", {}), ("rl", GRPO)),
        ("rl.kl_horizon", 500, ("rl", {}), ("rl", {"rl.kl_target": 6})),
        ("rl.reward_std", 2, ("rl", {"rl.scale_reward": "running"}), ("rl", {"rl.scale_reward": "fixed"})),
        ("rl.ptx.coef", 2, ("rl", {}), ("rl", PTX)),
        ("train.epochs", 2, ("rl", {}), ("sft", {})),
        ("train.max_tokens", 9, ("rl", {}), ("rl", PTX)),
        ("model.template_options", {"a": 1}, ("sft", {"model.chat_format": "plain"}), ("sft", {})),
        ("optimizer.momentum", 0.9, ("sft", {}), ("sft", SGD)),
        ("optimizer.eps", 0.1, ("sft", SGD), ("sft", {})),
        ("optimizer.head_lr", 0.1, ("rl", GRPO), ("rm", {})),
        ("optimizer.final_lr_ratio", 0.1, ("rm", {}), ("rm", {"optimizer.schedule": "cosine"})),
        ("memory.offload_reference", True, ("dpo", {}), ("distill", {})),
        ("memory.offload_rewards", True, ("rl", {}), ("rl", MODEL)),
        ("pipeline.micro_batches", 8, ("sft", {}), ("sft", {"pipeline.stages": 2})),
        ("tracking.name", "a", ("sft", {"tracking.tensorboard": True}), ("sft", {"tracking.wandb": True})),
    ],
)
def test_a_key_is_named_only_where_it_has_no_effect(key, value, unused_in, used_in):
    for (trainer, settings), expected in ((unused_in, [key]), (used_in, [])):
        assert unused_keys(load_config([], settings | {key: value}), trainer) == expected


def test_a_default_that_is_written_out_is_not_named():
    assert unused_keys(load_config([load_config([]).model_dump()]), "sft") == []


def test_sft_with_a_metric_function_uses_the_sampling_keys():
    assert unused_keys(load_config([], {"sampling.top_k": 5}), "sft", samples=True) == []


@pytest.mark.parametrize(
    ("trainer", "stack"),
    [
        ("rl", "defaults defaults_rlhf pythia_rlhf gpu_40gb oasst_df_x1000"),
        ("rl", "sentiment_demo seq2seq"),
        ("rl", "oasst_export recipe_ppo"),
        ("sft", "oasst_export recipe_sft pipeline"),
        ("rm", "oasst_export recipe_rm"),
        ("rm", "hh_harmless rm_small"),
        ("dpo", "hh_harmless dpo_small"),
        ("distill", "oasst_export distill_small"),
    ],
)
def test_the_documented_stacks_name_none(trainer, stack):
    assert unused_keys(load_config(stack.split()), trainer) == []


def test_a_run_warns_of_the_users_idle_keys_and_not_of_a_presets(cli):
    printed = cli("sft", "--configs", "small", "--dpo.beta", "0.3", "--model.name", "null", status=2)
    assert "These keys have no effect in this run: dpo.beta." in printed
