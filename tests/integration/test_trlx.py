import runpy
from pathlib import Path

import kit
import peft
import pytest
import transformers

from rlhf import trlx
from rlhf.config import load_config
from rlhf.config.yaml_files import dump_yaml
from rlhf.errors import InputError
from rlhf.trlx.data.configs import TRLConfig
from rlhf.trlx.data.default_configs import default_ilql_config, default_ppo_config, default_sft_config
from rlhf.trlx.models.modeling_ppo import PPOConfig


@pytest.fixture
def config(tiny):
    config = default_ppo_config().evolve(
        train={"batch_size": 4, "epochs": 3, "tracker": None}, method={"num_rollouts": 16, "ppo_epochs": 2}
    )
    config.model.model_path = config.tokenizer.tokenizer_path = tiny()
    config.method.gen_kwargs["max_new_tokens"] = 6
    return config


def test_a_ppo_script(config):
    calls = []

    def reward_fn(samples, prompts, outputs, tokenizer, **kwargs):
        calls.append((samples, prompts, outputs, kwargs["Gold"]))
        return [[0.1] * len(tokenizer(output)["input_ids"]) for output in outputs]

    config.model.peft_config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", lora_dropout=0.1, target_modules=["dense"])
    prompts = [{"prompt": prompt, "Gold": prompt.upper()} for prompt in kit.PROMPTS]
    trainer = trlx.train(
        reward_fn=reward_fn,
        prompts=prompts,
        eval_prompts=prompts[:3],
        metric_fn=lambda samples, **_: {"n": [2, 4]},
        config=config,
        stop_sequences=["e"],
    )
    last = trainer.result.metrics[-1]
    assert (last["step"], last["metrics/n"], trainer.result.config.model.lora.r) == (24, 3, 2)
    rows = [row for call in calls for row in zip(*call, strict=True)]
    assert all(sample == prompt + output and gold == prompt.upper() for sample, prompt, output, gold in rows)
    ended = [output.removesuffix(kit.EOS) for _, _, output, _ in rows if output.endswith(kit.EOS)]
    assert ended and not any("e" in output for output in ended)
    Path("saved").mkdir()
    Path("saved/README.md").write_text("My notes")
    trainer.save_pretrained("saved")
    assert Path("saved/README.md").read_text() == "My notes"
    assert not any(transformers.AutoModelForCausalLM.from_pretrained("saved", output_loading_info=True)[1].values())
    assert trainer.generate(**trainer.tokenizer(["a", "a b"], return_tensors="pt", padding=True)).shape[0] == 2


def test_prompts_may_be_left_out_and_their_keys_are_only_columns(config):
    config.model.peft_config = {"peft_type": "LORA"}
    assert (
        trlx.train(reward_fn=lambda samples, **_: [len(s) for s in samples], config=config).result.metrics[-1]["step"]
        == 24
    )
    prompts = [{"prompt": "a", "system": "b", "chosen": 1, "rejected": 3}]
    trainer = trlx.train(
        reward_fn=lambda prompts, rejected: [len(p) * r for p, r in zip(prompts, rejected, strict=True)],
        prompts=prompts,
        config=config,
    )
    assert trainer.result.metrics[-1]["reward/mean"] == 3


def test_an_sft_script_run_twice_loses_neither_run(tiny):
    config = TRLConfig.update(
        default_sft_config(),
        {
            "train.total_steps": 6,
            "train.tracker": None,
            "tokenizer.tokenizer_path": tiny(),
            "optimizer.kwargs.lr": 0.01,
            "scheduler.kwargs.eta_min": 0.01,
        },
    )
    dialogues = trlx.train(tiny(), samples=[["Q:", " yes", " Q:", " yes"]] * 8, config=config)
    texts = trlx.train(
        tiny(),
        samples=kit.PROMPTS,
        eval_prompts=["The"],
        metric_fn=lambda prompts, **_: {"n": [len(prompts[0])]},
        config=config,
    )
    assert (dialogues.result.run_dir.name, texts.result.run_dir.name) == ("ckpts", "ckpts-2")
    assert dialogues.result.metrics[-1]["train/loss"] < dialogues.result.metrics[0]["train/loss"] / 2
    assert (texts.result.metrics[-1]["step"], texts.result.metrics[-1]["metrics/n"]) == (6, 3)


def test_sizes_are_per_rank_and_steps_count_batches(config, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    config = config.evolve(
        train={"total_steps": 20, "eval_interval": 16},
        method={"target": 6, "scale_reward": "ref"},
        scheduler={"kwargs": {"T_max": 50, "eta_min": 3e-6}},
    )
    Path("ppo.yaml").write_text(dump_yaml(config.to_dict()))
    assert isinstance(TRLConfig.load_yaml("ppo.yaml").method, PPOConfig)
    native = load_config([{"seed": 9}, "ppo.yaml"])
    assert (native.rl.rollouts, native.train.batch_size, native.train.max_steps, native.train.eval_every) == (
        48,
        12,
        20,
        2,
    )
    assert native.rl.rollouts / native.rl.kl_horizon == pytest.approx(2 * 4 / 10_000)
    assert (native.sampling.max_prompt_tokens, native.model.trainable_layers, native.rl.scale_reward, native.seed) == (
        1018,
        2,
        "fixed",
        9,
    )
    assert (native.optimizer.schedule, native.optimizer.schedule_steps, native.optimizer.final_lr_ratio) == (
        "cosine",
        50,
        pytest.approx(0.1),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method.name": "ILQLConfig"}, "ILQL"),
        ({"train.trainer": "NeMoPPOTrainer"}, "NeMo"),
        ({"train.batchsize": 2}, "Did you mean `batch_size`"),
        ({"method.gen_kwargs.num_beams": 4}, "num_beams"),
        ({"method.gen_kwargs.do_sample": False}, "do_sample"),
        ({"method.gen_kwargs.typical_p": 0.5}, "typical_p"),
        ({"method.num_value_layers_unfrozen": 2}, "num_value_layers_unfrozen"),
        ({"model.peft_config": {"peft_type": "PREFIX_TUNING"}}, "PREFIX_TUNING"),
        ({"optimizer.name": "adam_8bit_bnb"}, "adam_8bit_bnb"),
        ({"method.target": 0}, "`method.target`: `rl.kl_target` should be greater than 0"),
    ],
)
def test_what_is_not_offered_is_refused_by_name(config, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        trlx.train(reward_fn=lambda samples: [0] * len(samples), prompts=["a"], config=TRLConfig.update(config, change))


def test_ilql_is_refused_however_it_is_asked_for():
    for call in (default_ilql_config, lambda: trlx.train("gpt2", samples=["a"], rewards=[1])):
        with pytest.raises(InputError, match="ILQL"):
            call()


@pytest.mark.parametrize(
    ("example", "flags", "metric", "gain"),
    [
        *kit.long(
            ("shortest_paths", "", "metrics/optimality", 0.8), ("dense_reward", "--rl.iterations 12", "reward/mean", 4)
        ),
        (
            "sentiment_lora",
            "--model.name EleutherAI/pythia-14m --rl.iterations 1 --train.eval_size 8 --sampling.top_k 50",
            "eval/kl",
            0.001,
        ),
    ],
)
def test_examples(monkeypatch, example, flags, metric, gain):
    monkeypatch.setattr("sys.argv", [example, *flags.split()])
    runpy.run_path(str(kit.ROOT / f"examples/{example}.py"))
    first, *_, last = kit.read_lines(f"runs/{example}/metrics.jsonl")
    assert last[metric] > first[metric] + gain
    assert last.get("metrics/optimality", 1) >= 0.9
