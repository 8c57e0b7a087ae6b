"""Two real ranks, under DeepSpeed and DDP, against one process. Each test forks its own pair."""

from pathlib import Path

import kit
import pytest
import transformers
from ranks import settings

# The quick cases have each ZeRO stage, and both optimizers. The long ones have their other pairings.
ENGINES = ["ddp", "zero1", "zero2_offload", "zero3_offload", *kit.long("zero1_offload", "zero2", "zero3")]
# Odd sizes, uneven micro-batches, and a last batch that leaves one rank with nothing.
TROUBLES = {
    "raise": "raised KeyError",
    "nan": "returned nan",
    "short": "returned 4 scores",
    "hang": "time limit",
    "SIGTERM": "SIGTERM",
}
SPARSE = {"function": "reward_models.rules:regex", "args": {"pattern": "e"}}  # so that some groups score alike
GAME = {"environment": f"{kit.ROOT}/tests/sample_environments.py:Uneven", "rewards": [], "sampling__max_turns": 4}
MIXTURE = {
    "datasets": [
        {"path": "builtin:review_openers", "name": "few", "size": 3, "weight": 2, "rewards": ["regex"]},
        {"path": "builtin:additions", "size": 3, "rewards": ["letters"]},
    ],
    "rewards": [SPARSE, kit.reward("letters", run_on="main")],
    "rl__curriculum": True,
    "length": 3,
}
VARIANTS = {
    "lora": ("rl", {"model__lora": {}, "memory__gradient_checkpointing": True}, ["zero2_offload", "zero3"]),
    "ptx": ("rl", {"rl__ptx__datasets": ["builtin:review_openers"]}, ["ddp", "zero2_offload"]),
    "grpo": ("rl", {"rl__algorithm": "grpo", "rl__rollouts": 12}, ["zero2_offload"]),
    **{
        name: ("rl", {"rl__algorithm": name, "rl__rollouts": 12, "rl__kl_coef": 0.05} | settings, [engine])
        for name, settings, engine in [
            ("dapo", {"rl__mask_truncated": False, "rewards": [SPARSE]}, "zero2_offload"),
            ("gspo", {"rl__entropy_coef": 0.1, "rl__kl_in": "loss"}, "zero3"),
            ("dr_grpo", {}, "ddp"),
            ("cispo", {}, "ddp"),
            ("reinforce_pp", {}, "ddp"),
        ]
    },
    "episodes": ("rl", GAME, ["zero2_offload", "zero3"]),
    "sft": ("sft", {}, ["zero2_offload", "zero3", "pipeline"]),
    "checkpointing": ("sft", {"memory__gradient_checkpointing": True}, ["zero3"]),
    "rm": ("rm", {}, ["zero2_offload", "zero3"]),
    "dpo": ("dpo", {}, ["zero2_offload", "zero3"]),
    "distill": ("distill", {}, ["zero2_offload", "zero3"]),
    **{
        name: ("dpo", {"dpo__loss": name}, ["zero2_offload", "zero3", "fsdp2"])
        for name in ("ipo", "simpo", "orpo", "kto")
    },
    "on_policy": ("distill", {"distill__on_policy": True, "rewards": []}, ["zero2_offload", "zero3", "fsdp2"]),
    "teacher": ("distill", {"distill__on_policy": True, "rewards": [SPARSE]}, ["zero2_offload", "zero3"]),
    "mixture": ("rl", MIXTURE, ["zero2_offload", "zero3"]),
}


def texts(run):
    return [(row["prompt"], row["output"]) for row in kit.read_lines(Path(run, "samples.jsonl"))]


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_give_the_samples_and_the_update_of_one(on_two_ranks, job, alone, engine):
    assert "world size 2" in on_two_ranks(job("two", engine))
    assert kit.largest_gap(alone("one"), "two") < 1e-5
    assert texts("one") == texts("two")
    assert kit.untimed("two")[-1] == pytest.approx(kit.untimed("one")[-1], abs=1e-3)
    assert kit.largest_gap("one", alone("still", optimizer__lr=0)) > 1e-3
    assert not any(transformers.AutoModelForCausalLM.from_pretrained("two/model", output_loading_info=True)[1].values())


def test_a_callback_fails_or_stops_all_ranks_together(on_two_ranks, job):
    jobs = job("two", "ddp", length=3), job("two", "ddp", length=3, train__resume=True)
    on_two_ranks(*jobs, first_fails_with=["ZeroDivisionError", "kept at iteration 1"], program="train_with_callback")
    assert [row.get("stopped") for row in kit.untimed("two")] == [None, 1] and Path("two/model").is_dir()
    assert len(kit.read_lines("two/rollouts.jsonl")) == 11


QUICK = {
    "lora": ["zero3"],
    "grpo": ["zero2_offload"],
    "episodes": ["zero2_offload", "zero3"],
    "sft": ["zero2_offload", "pipeline"],
    "rm": ["zero2_offload"],
    "dpo": ["zero3"],
    "kto": ["zero3"],
    "on_policy": ["zero3"],
    "mixture": ["zero2_offload"],
}


@pytest.mark.parametrize(
    ("name", "engines"), [*QUICK.items(), *kit.long(*((name, each[2]) for name, each in VARIANTS.items()))]
)
def test_every_method_gives_one_processs_update(on_two_ranks, job, alone, name, engines):
    trainer, overrides, _ = VARIANTS[name]
    overrides = {"length": 1 if trainer == "rl" else 4} | overrides
    chunk_tokens = {"zero3": 3}  # which gathers the head at each call, so the ranks must make as many
    on_two_ranks(*(job(e, e, trainer, chunk_tokens=chunk_tokens.get(e), **overrides) for e in engines))
    alone("one", trainer, **overrides)
    for engine in engines:
        assert kit.largest_gap("one", engine) < 1e-5


@pytest.mark.parametrize(
    ("trainer", "engine"),
    [
        # Loading depends on the stage and on the offload, but not on their pairing.
        ("sft", "zero3_offload"),
        ("rl", "zero2_offload"),
        *kit.long(("sft", "ddp"), ("rm", "zero2_offload")),
        *kit.long(
            *(("sft", name) for name in ["pipeline", "zero1", "zero1_offload", "zero2", "zero2_offload", "zero3"])
        ),
    ],
)
def test_resuming_is_bit_for_bit(on_two_ranks, job, trainer, engine):
    on_two_ranks(
        job("whole", engine, trainer, length=6),
        job("parts", engine, trainer, length=3),
        job("parts", engine, trainer, length=6, train__resume=True),
    )
    assert kit.largest_gap("whole", "parts") == 0
    assert kit.untimed("whole") == kit.untimed("parts") and len(kit.untimed("parts")) == 7


@pytest.mark.long
def test_a_pipeline_keeps_tied_embeddings_tied(on_two_ranks, job, alone, tiny):
    options = {"length": 8, "model__name": tiny("gpt2")}
    on_two_ranks(job("two", "pipeline", "sft", **options))
    assert kit.largest_gap(alone("one", "sft", **options), "two") < 1e-5


def test_a_run_moves_between_rank_counts(on_two_ranks, job, alone, train):
    alone("one_then_two")
    on_two_ranks(job("one_then_two", length=2, train__resume=True), job("two_then_one"))
    train(output="two_then_one", **settings(length=2, train__resume=True))
    alone("whole", length=2)
    for moved in ("one_then_two", "two_then_one"):
        assert kit.largest_gap("whole", moved) < 1e-5


@pytest.mark.parametrize("trouble", ["raise", "hang", "SIGTERM", *kit.long("nan", "short")])
def test_trouble_on_one_rank_ends_both_with_one_message(on_two_ranks, job, trouble):
    hangs, arguments = trouble == "hang", {"trouble": trouble, "on_call": 4, "on_rank": 1}
    troubled = job("run", length=3, rewards=[kit.reward("troubled", timeout=2 if hangs else 600, args=arguments)])
    resumed = job("run", length=3, rewards=[kit.reward("troubled")], train__resume=True)
    on_two_ranks(troubled, *[resumed] * hangs, first_fails_with=(TROUBLES[trouble], "kept at iteration 1"))


def test_a_nan_on_one_rank_skips_the_step_on_both(on_two_ranks, job):
    options, precisions = {"trainer": "sft", "length": 2, "nan": True}, ("fp32", "bf16")
    on_two_ranks(
        *(job(precision, model__precision=precision, **options) for precision in precisions),
        job("rollback", guards__max_skipped_steps=1, **options),
    )
    for precision in precisions:
        assert kit.untimed(precision)[-1]["guards/skipped_steps"] == 1
    assert kit.untimed("rollback")[-1]["guards/rollbacks"] == 1


def test_16_bit_weights_under_zero_2(on_two_ranks, job):
    printed = on_two_ranks(
        job("whole", length=2, model__precision="bf16"),
        job("parts", model__precision="bf16"),
        job("parts", length=2, model__precision="bf16", train__resume=True),
        job("mixed", model={"precision": "bf16", "weights": "fp32"}),
    )
    first = kit.untimed("whole")
    assert {str(tensor.dtype) for tensor in kit.weights("whole").values()} == {"torch.bfloat16"}
    assert abs(first[1]["policy/kl"]) < 0.1 and first[1]["policy/sampler_drift"] < 0.05 and first[2]["policy/kl"] != 0
    assert kit.largest_gap("whole", "parts") == 0
    assert "bf16 matmuls." in printed


def test_a_killed_rank_ends_the_other(fork_ranks, config_file):
    """With no launcher to clean up, as when the other rank is on another host."""
    path = config_file(rewards=[kit.reward("troubled", args={"trouble": "SIGKILL", "on_call": 4, "on_rank": 1})])
    first, second = fork_ranks("command", "rl", "--configs", path)
    second.finish(-9)
    assert "error: Lost contact with another rank" in first.finish(1)
