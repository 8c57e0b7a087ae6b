"""Default updates move what they should, and nothing else."""

import families
import kit
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import rlhf
from rlhf.jobs import run
from rlhf.models.forward.plain import PlainDecoder
from rlhf.models.prediction import Distribution


def moved(start, run_dir):
    before, after = kit.plain(start).state_dict(), kit.plain(f"{run_dir}/model").state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_ppo_credits_the_first_token_of_a_long_response_like_the_last(recipe):
    sampling = {"max_prompt_tokens": 16, "min_new_tokens": 100, "max_new_tokens": 100}
    job = run.checked_job("rl", recipe(rewards=[kit.reward("by_first_token")], sampling=sampling, train__batch_size=8))
    loop = run.assemble(job, run.load(job))
    (term,) = kit.first_step(loop)[0]
    first, last, scores = np.transpose(
        [(e.advantages[0], e.advantages[-1], e.score.total) for e in kit.episodes_of(term)]
    )
    assert first == pytest.approx(last, abs=1e-3) and np.corrcoef(first, scores)[0, 1] > 0.999
    scaled = scores / scores.std(ddof=1)
    assert [episode.returns[0] for episode in kit.episodes_of(term)] == pytest.approx(scaled, abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "int16", "bf16"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_gspo_clips_nothing_while_no_weight_moves(train, request, precision, epochs):
    if precision == "int16":
        request.getfixturevalue("cpp")
    rl = {"algorithm": "gspo", "rollouts": 16, "epochs": epochs, "clip_range": 1e-6, "clip_range_high": 1e-6}
    last = train(model__precision=precision, rl=rl, optimizer__lr=0, memory__micro_batch_tokens=64).metrics[-1]
    assert last["policy/clipfrac"] == 0 and last["grad_norm"] > 0 and last["policy/sampler_drift"] > 0


def test_gspo_clips_nothing_on_two_ranks_until_weights_move(job, on_two_ranks):
    options = {"model__precision": "bf16", "rl": {"algorithm": "gspo", "rollouts": 16, "epochs": 2}}
    on_two_ranks(job("still", "ddp", optimizer__lr=0, **options), job("moving", "ddp", **options))
    assert kit.untimed("still")[-1]["policy/clipfrac"] == 0 < kit.untimed("moving")[-1]["policy/clipfrac"]


@pytest.mark.parametrize(("algorithm", "kl_in"), [*((name, "reward") for name in kit.REWARD_METHODS), ("grpo", "loss")])
def test_a_constant_reward_moves_nothing(recipe, tiny, algorithm, kl_in):
    config = recipe(rl={"algorithm": algorithm, "kl_coef": 0.05, "kl_in": kl_in})
    result = rlhf.train(config, rewards=lambda outputs: [0.7] * len(outputs))
    assert not moved(tiny(), "run") and result.metrics[-1]["step"] == 8


def test_dapo_learns_from_responses_that_are_all_cut(train):
    options = {"rewards": [kit.reward("by_first_token")], "sampling": {"min_new_tokens": 2, "max_new_tokens": 2}}
    rl = {"algorithm": "dapo", "iterations": 8, "rollouts": 32, "epochs": 1}
    first, *_, last = train(rl=rl, train={"batch_size": 32}, optimizer__lr=0.01, **options).metrics[1:]
    assert last["rollout/cut"] == 1 and last["rollout_scores/mean"] > first["rollout_scores/mean"] + 0.1


def test_a_method_with_no_reference_is_still_guarded(train):
    rl = {"algorithm": "dr_grpo", "iterations": 3}
    assert train(output="calm", rl=rl).metrics[-1]["guards/rollbacks"] == 0
    with pytest.raises(rlhf.RunError, match=r"KL to the policy before the last iteration.*nothing was exported"):
        train(rl=rl, optimizer__lr=1.0)


def test_a_plain_model_whose_sampler_disagrees_with_its_trainer_is_refused(train, tiny, monkeypatch):
    step = PlainDecoder.step

    def forgetful(self, tokens):
        self.cache, self.mask = None, self.mask[:, -self.ids.shape[1] :]
        return step(self, tokens)

    monkeypatch.setattr(PlainDecoder, "step", forgetful)
    with pytest.raises(rlhf.InputError, match="family opt, samples from another distribution"):
        train(model__name=tiny("opt"))


QUICK = ["mamba", "rwkv", "recurrent_gemma", "gemma4_text"]


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        *((kind, None) for kind in QUICK),
        *kit.long(*((k, lora) for k in families.FAMILIES for lora in (None, {}) if k not in QUICK or lora == {})),
    ],
)
def test_each_family_samples_what_it_trains_and_exports_what_it_learnt(train, kind, lora):
    name, rl = families.make_family(kind, kind), {"iterations": 1, "epochs": 1}
    result = train(model={"name": name, "lora": lora}, rl=rl, train__batch_size=8)
    assert result.metrics[-1]["policy/sampler_drift"] < 1e-4 and moved(name, "run")
    batch = kit.random_batch(0)
    ours = kit.load("run/checkpoints/000001")(batch).logprobs(Distribution(320))
    assert ours.detach() == pytest.approx(kit.plain_logprobs(kit.plain("run/model"), batch).detach(), abs=1e-3)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "gate_up_proj", "down_proj"]])
def test_lora_reaches_experts_that_are_stacked(train, targets):
    name = families.make_family("base", "gpt_oss")
    train("sft", model={"name": name, "lora": {"target_modules": targets}}, train__max_steps=2)
    assert {"gate_up_proj", "down_proj"} <= {key.rpartition(".")[2] for key in moved(name, "run")}


def test_a_lora_target_that_matches_nothing_is_refused_before_weights_load(train, tiny, no_weights):
    with pytest.raises(rlhf.InputError, match=r"has no `v_prj`. Did you mean `v_proj`"):
        train("sft", model={"name": tiny("llama"), "lora": {"target_modules": ["q_proj", "v_prj"]}})


@pytest.mark.parametrize(("multiple", "rows"), [(None, 322), (128, 384)])
def test_an_adapter_brings_the_size_of_its_embeddings(train, tiny, multiple, rows):
    import peft

    model, tokenizer = (
        kit.plain(tiny("llama", spare_rows=20)),
        transformers.AutoTokenizer.from_pretrained(tiny("llama")),
    )
    tokenizer.add_tokens(["<plan>", "</plan>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=multiple, mean_resizing=False)
    adapters = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    peft.get_peft_model(model, adapters).save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    train("sft", model={"name": "adapter", "chat_format": "plain"}, train__max_steps=1)
    assert len(load_file("run/model/model.safetensors")["lm_head.weight"]) == rows
    assert kit.load("run/checkpoints/000001").head.width == rows
