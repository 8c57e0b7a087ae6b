"""Fixtures for runs on several ranks, and for the same runs in one process."""

import json
from pathlib import Path

import kit
import pytest

ODD = {
    "rl": {"rollouts": 11, "kl_target": 0.01, "kl_horizon": 16, "scale_reward": "running"},
    "train": {"batch_size": 5, "eval_size": 5, "eval_every": 3},
    "memory__micro_batch_tokens": 48,
    "optimizer": {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "head_lr": 0.01},
    "rewards": [kit.reward("checks_columns"), kit.reward("only_on_main", run_on="main")],
}
OTHER_ENGINES = {
    "ddp": {},
    "fsdp2": {"parallel__fsdp": True},
    "tensor": {"parallel__tensor": 2},
    "pipeline": {"pipeline__stages": 2},
    "zero_bubble": {"pipeline": {"stages": 2, "schedule": "zero_bubble"}},
    "2bw": {"pipeline": {"stages": 2, "schedule": "2bw"}},
}


def settings(trainer="rl", length=1, **overrides):
    return ODD | {"rl__iterations" if trainer == "rl" else "train__max_steps": length} | overrides


@pytest.fixture
def alone(trained):
    return lambda output, trainer="rl", **overrides: trained(trainer, output, **settings(trainer, **overrides))


@pytest.fixture
def job(recipe):
    def describe(output, engine="zero2_offload", trainer="rl", nan=False, chunk_tokens=None, **overrides):
        if engine in OTHER_ENGINES:
            overrides = OTHER_ENGINES[engine] | overrides
        else:
            kit.need_deepspeed()
            zero = {
                "stage": int(engine[4]),
                "cpu_offload": engine.endswith("offload"),
                "stage3_param_persistence_threshold": 40,
            }
            Path(f"{engine}.json").write_text(json.dumps({"zero_optimization": zero}))
            overrides["train__deepspeed"] = f"{engine}.json"
        config = recipe(trainer, output, **settings(trainer, **overrides)).model_dump(exclude_unset=True)
        return trainer, config, nan, chunk_tokens

    return describe


@pytest.fixture
def on_two_ranks(fork_ranks):
    """Runs jobs in turn, checks that each ends alike on both ranks and as it should, and returns what they printed."""

    def run(*jobs, first_fails_with=(), program="train_each", ranks=2):
        printed = "".join(rank.finish() for rank in fork_ranks(program, *jobs, ranks=ranks))
        outcomes, on_rank_1 = (json.loads(Path(f"outcomes-{rank}.json").read_text()) for rank in (0, 1))
        assert outcomes == on_rank_1
        if first_fails_with:
            message = outcomes.pop(0)
            assert all(words in message for words in first_fails_with), message
        assert outcomes == ["done"] * len(outcomes)
        return printed

    return run
