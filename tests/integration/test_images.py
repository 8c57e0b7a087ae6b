"""Runs and commands on data with images."""

import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import kit
import local_judge
import pytest
import torch
import transformers
import vision

import rlhf
from reward_models.classifier import ClassifierScorer
from reward_models.contract import Sample
from rlhf.config.rewards.model import ModelReward
from rlhf.config.schema import Memory
from rlhf.data.templates.tool_calls import Parsed
from rlhf.errors import InputError, ToolkitError
from rlhf.models.io.descriptions import describe
from rlhf.models.io.loading import load_classifier, load_language_model
from rlhf.models.vision import tower
from rlhf.rollout.observations import as_observation
from rlhf.types import Prompt, Record

PICTURES = f"{kit.ROOT}/tests/sample_pictures.py"
LIMITS = {"sampling__max_prompt_tokens": 200, "train__max_tokens": 256}
GRPO = {"rl__algorithm": "grpo", "rl__group_size": 4, "rl__kl_coef": 0.05}
METHODS = {
    "sft": ("sft", {}),
    "rm": ("rm", {}),
    **{loss: ("dpo", {"dpo__loss": loss}) for loss in ("sigmoid", "orpo", "kto")},
    **{name: ("rl", {"rl__algorithm": name, "rl__rollouts": 16, "rl__iterations": 1}) for name in kit.REWARD_METHODS},
    "lora": ("rl", {"model__lora": {}, "memory__gradient_checkpointing": True}),
}


@pytest.fixture
def pictured(vlm, tmp_path):
    """The overrides for a run of this family on pictures."""

    def overrides(kind="qwen2_5_vl", trainer="rl", every=3, count=12, **more):
        path = vision.write_data(tmp_path / "data", trainer, count, every)
        data = {"model__name": vlm(kind), "datasets": [{"path": path, "val_split": 0.25}]}
        return data | LIMITS | ({"distill__teacher": vlm(kind, seed=1)} if trainer == "distill" else {}) | more

    return overrides


@pytest.fixture
def encoded(monkeypatch):
    """Counts how often a tower runs on each image."""
    counts, real = Counter(), tower.image_features

    def counted(body, inputs, device):
        counts[inputs["pixel_values"].numpy().tobytes()] += 1
        return real(body, inputs, device)

    monkeypatch.setattr(tower, "image_features", counted)
    return counts


def changed(start, folder):
    exported = describe(str(folder))
    after = (load_classifier(exported) if exported.is_classifier else vision.own_model(folder)).model.state_dict()
    before = vision.own_model(start).model.state_dict()
    return {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_the_language_model_and_leaves_the_tower(train, pictured, vlm, method):
    trainer, settings = METHODS[method]
    kind = vision.NAMED[list(METHODS).index(method) % len(vision.NAMED)]
    folder = train(trainer, **pictured(kind, trainer, **settings)).run_dir / "model"
    assert changed(vlm(kind), folder) in ({"language_model"}, {"text_model"})


@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("kind", [*vision.NAMED, *kit.long(*vision.OTHERS)])
def test_a_step_of_sft_is_that_of_plain_transformers_and_the_export_loads_there(
    train, pictured, vlm, kind, train_vision
):
    sgd = {"optimizer": {"name": "sgd", "lr": 0.1, "max_grad_norm": None, "weight_decay": 0, "warmup_steps": 0}}
    settings = pictured(
        kind, "sft", count=6, train__batch_size=6, train__max_steps=1, model__train_vision=train_vision, **sgd
    )
    settings["datasets"][0] |= {"use": "train"}
    folder = train("sft", **settings).run_dir / "model"

    theirs, processor, chat = vision.own_model(vlm(kind)), vision.own_processor(folder), describe(vlm(kind))
    logprobs = []
    for row in kit.read_lines(Path("data/sft.jsonl")):
        images = [rlhf.images.from_file(Path("data", name)) for name in row["images"]]
        asked = [{"role": "user", "content": row["prompt"], "images": images}]
        start = vision.own_inputs(processor, asked, add_generation_prompt=True)["input_ids"].shape[1]
        inputs = vision.own_inputs(processor, [*asked, vision.reply(row["completion"])])
        targets = torch.arange(start, inputs["input_ids"].shape[1] - 1)  # all but the newline after the turn
        logprobs.append(vision.own_logprobs(theirs, inputs, targets, len(chat.tokenizer)))
    (-torch.cat(logprobs).mean()).backward()
    exported, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    trained = {*(theirs if train_vision else theirs.get_decoder()).parameters(), *theirs.lm_head.parameters()}
    trained = {weight for weight in trained if weight.grad is not None}
    for name, weight in theirs.named_parameters():
        gradient = (weight - exported.get_parameter(name)) / 0.1
        assert (gradient - (weight.grad if weight in trained else 0)).abs().max() < 1e-4, name
    assert "image-text-to-text" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        *zip(vision.NAMED, ["zero2_offload", "zero3", "fsdp2", "ddp", "zero3"], strict=True),
        *kit.long(*((kind, engine) for kind in [*vision.NAMED, "llava"] for engine in ("zero2", "zero3_offload"))),
    ],
)
def test_two_ranks_equal_one_also_where_a_rank_has_no_image(on_two_ranks, job, alone, pictured, kind, engine):
    # Each step has one example for each rank, and every other example has no image.
    sft = pictured(kind, "sft", every=2, length=4, train__batch_size=2)
    rl = pictured(kind, rewards=[kit.reward("letters")])
    on_two_ranks(job("two", engine, "sft", **sft), job("two-rl", engine, **rl))
    assert kit.largest_gap(alone("one", "sft", **sft), "two") < 1e-5
    assert kit.largest_gap(alone("one-rl", **rl), "two-rl") < 1e-5
    samples = (kit.read_lines(Path(run, "samples.jsonl")) for run in ("one-rl", "two-rl"))
    assert [row["output"] for row in next(samples)] == [row["output"] for row in next(samples)]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
def test_tensor_parallelism_equals_one_rank(on_two_ranks, job, alone, pictured, vlm, kind):
    settings = pictured(kind, "sft", length=2) | {"model__name": vlm(kind, num_key_value_heads=2)}
    on_two_ranks(job("two", "tensor", "sft", **settings))
    assert kit.largest_gap(alone("one", "sft", **settings), "two") < 1e-5


def test_the_tower_runs_once_for_an_image_in_an_iteration(train, pictured, encoded, monkeypatch):
    """The policy, its reference, a critic and a reward model all read it, for several epochs."""
    scorer = str(train("rm", "rm", **pictured(trainer="rm")).run_dir / "model")
    monkeypatch.setattr(tower, "CACHE_BYTES", 0)
    rounds, real = [], tower.Tower.keeping

    @contextmanager
    def keeping(self):
        encoded.clear()
        with real(self):
            yield
        rounds.append(Counter(encoded))

    monkeypatch.setattr(tower.Tower, "keeping", keeping)
    train(**pictured(rewards=[{"model": scorer}], rl__critic=scorer, rl__rollouts=16))
    assert len(rounds) == 2
    assert all(len(counts) > 4 and set(counts.values()) == {1} for counts in rounds)


@pytest.mark.parametrize("engine", ["zero2_offload", *kit.long("ddp")])
def test_a_tower_trains_on_two_ranks_as_on_one(on_two_ranks, job, alone, pictured, engine):
    sft = pictured("qwen3_vl", "sft", every=2, length=4, train__batch_size=2, model__train_vision=True)
    rl = pictured("gemma3", rewards=[kit.reward("letters")], length=2, model__train_vision=True)
    on_two_ranks(job("two", engine, "sft", **sft), job("two-rl", engine, **rl))
    assert kit.largest_gap(alone("one", "sft", **sft), "two") < 1e-5
    assert kit.largest_gap(alone("one-rl", **rl), "two-rl") < 1e-4


@pytest.mark.parametrize("lora", [None, {}])
def test_a_trained_tower_samples_as_it_is_now_and_the_reference_keeps_the_first(train, pictured, vlm, cli, lora):
    """No layer of the language model trains, so all of the KL comes from the tower."""
    only_the_tower = {
        "model__train_vision": True,
        "model__lora": lora,
        "model__trainable_layers": 1 if lora == {} else 0,
    }
    one_step = {"rl__epochs": 1, "train__batch_size": 8, "optimizer__lr": 0.02, "train__export": "last"}
    run = train(**pictured("qwen3_5", every=0, **GRPO | only_the_tower | one_step))
    assert "visual" in changed(vlm("qwen3_5"), run.run_dir / "model")
    assert run.metrics[-1]["policy/sampler_drift"] < 1e-4
    assert abs(run.metrics[-1]["eval/kl"]) > 0.01
    checkpoint = sorted((run.run_dir / "checkpoints").glob("0*"))[-1]
    exported, stored = (load_language_model(describe(str(each))).tower for each in (run.run_dir, checkpoint))
    assert torch.allclose(*(each.features(vision.image(0), torch.device("cpu")) for each in (exported, stored)))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_vl", {}),
        ("gemma3", {"model__lora": {}, "memory__offload_reference": True}),
        *kit.long(("qwen3_5", {"model__lora": {}}), ("idefics3", {"model__train_vision": True}), ("llava", {})),
    ],
)
def test_a_gpu_trains_on_images_in_16_bits(train, pictured, gpu, kind, settings):
    run = train(**pictured(kind, model__precision="bf16", optimizer__lr=1e-6, rl__iterations=1, **GRPO | settings))
    assert run.metrics[-1]["policy/sampler_drift"] < 0.05
    assert abs(run.metrics[-1]["eval/kl"]) < 0.5


@pytest.mark.parametrize("train_vision", [False, *kit.long(True)])
def test_a_run_resumes_bit_for_bit_and_not_with_other_pictures(train, pictured, train_vision):
    settings = pictured("qwen3_5", model__train_vision=train_vision, **GRPO)
    whole = train(output="whole", **settings | {"rl__iterations": 3}).run_dir
    train(**settings | {"rl__iterations": 1})
    resumed = train(**settings | {"rl__iterations": 3, "train__resume": True}).run_dir
    assert kit.largest_gap(whole, resumed) == 0
    vision.picture(99).save("data/pictures/1-0.png")
    with pytest.raises(InputError, match="datasets"):
        train(**settings | {"rl__iterations": 4, "train__resume": True})


def test_a_reward_gets_each_samples_own_images(recipe, pictured):
    seen = []

    def sizes(prompts, images):
        seen.extend(zip(prompts, images, strict=True))
        return [float(len(own)) for own in images]

    rlhf.train(recipe(**pictured(rewards=[])), rewards=sizes)
    assert {len(images) for _, images in seen} == {0, 1, 2}
    for prompt, images in seen:
        assert prompt.count("<image>") == len(images)
        assert all(image.size in vision.SIZES and image.mode == "RGB" for image in images)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", *kit.long("qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava")])
def test_a_reward_model_scores_as_its_card_loads_it(train, pictured, kind):
    folder = train("rm", **pictured(kind, "rm", optimizer__lr=0.01)).run_dir / "model"
    scorer = ClassifierScorer(ModelReward(model=str(folder)))
    scorer.load(torch.device("cpu"), Memory())
    records = [Record([vision.user("<image>What is it?", seed)]) for seed in (0, 4)]
    scores = scorer([Sample(Prompt([], record), "the story", [], True) for record in records])
    assert abs(scores[0] - scores[1]) > 1e-4

    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    exec(re.sub(r"processor = .*", "", code).replace("path/to/model", str(folder)), names := {})
    for record, score in zip(records, scores, strict=True):
        inputs = vision.own_inputs(vision.own_processor(folder), [*record.messages, vision.reply("the story")])
        offset = getattr(names["model"].config, "score_offset", 0)
        assert names["model"](**inputs).logits.item() + offset == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize("on_policy", [False, True])
def test_a_teacher_sees_the_images_through_its_own_tower(train, pictured, vlm, tiny, on_policy):
    settings = pictured(trainer="distill", distill__on_policy=on_policy, rewards=[])
    other, same = (
        train("distill", name, **settings | {"distill__teacher": vlm("qwen2_5_vl", seed=seed)}).metrics[0]
        for name, seed in (("other", 1), ("same", 0))
    )
    assert abs(same["eval/teacher_kl"]) < 1e-5 < 0.1 < other["eval/teacher_kl"]


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize(
    "episodes",
    [{"environment": f"{PICTURES}:Screens", "sampling__max_turns": 3}, {"agent": f"{PICTURES}:looks_again"}],
    ids=["environment", "agent"],
)
def test_an_episodes_images_are_sampled_and_trained_alike(train, pictured, kind, episodes):
    limits = {"sampling__max_prompt_tokens": 200, "sampling__max_episode_tokens": 500}
    run = train(**pictured(kind, rewards=[], rl__iterations=1, optimizer__lr=0) | episodes | limits)
    assert run.metrics[-1]["policy/sampler_drift"] < 1e-4
    assert run.metrics[-1].get("episodes/segments", 1) == 1
    for row in kit.read_lines(run.run_dir / "rollouts.jsonl"):
        assert len(row["messages"][2]["images"]) == row["messages"][2]["content"].count("<image>") == 1


@pytest.fixture
def always_zooms(monkeypatch):
    """A random model writes no calls, so each of its short turns is read as one."""
    calls = Parsed("", [{"name": "zoom", "arguments": {}}])
    monkeypatch.setattr("rlhf.rollout.interaction.call_parser", lambda *_: lambda *_: calls)
    monkeypatch.setattr(
        "rlhf.rollout.stops.StopRules.ending", lambda self, prompt, ids: "eos" if len(ids) > 2 else None
    )


def train_with_zoom(recipe, model, result):
    def zoom():
        """Looks closer."""
        return result

    limits = {"sampling__max_prompt_tokens": 300, "sampling__max_turns": 2, "rl__iterations": 1}
    return rlhf.train(recipe(model__name=model, optimizer__lr=0, **limits), tools=[zoom])


def test_a_tools_unusable_image_is_a_failed_call(recipe, vlm, always_zooms):
    run = train_with_zoom(recipe, vlm("qwen3_vl"), vision.picture(7, (900, 2)))
    result = kit.read_lines(run.run_dir / "rollouts.jsonl")[0]["messages"][2]
    assert result["content"].startswith("Error: the processor refuses an image of 900 x 2")


def test_an_agent_that_keeps_the_images_back_has_failed(train, pictured):
    with pytest.raises(ToolkitError, match="sent none of its record's images"):
        train(**pictured(every=0, rewards=[], agent=f"{PICTURES}:asks_blindly"))


def test_a_tool_hands_an_image_to_a_model_whose_data_is_text(recipe, vlm, always_zooms, encoded):
    run = train_with_zoom(recipe, vlm("qwen3_5"), ["Closer: ", vision.picture(7)])
    assert list(encoded.values()) == [1]
    assert run.metrics[-1]["policy/sampler_drift"] < 1e-4
    result = kit.read_lines(run.run_dir / "rollouts.jsonl")[0]["messages"][2]
    assert (result["role"], result["content"], len(result["images"])) == ("tool", "Closer: <image>", 1)


def test_a_tools_data_about_an_image_stays_text(tmp_path):
    vision.picture(0).save(path := tmp_path / "private.png")
    for found in ([{"type": "image", "url": "https://example.invalid/a.png"}], {"type": "image", "path": str(path)}):
        assert as_observation(found) == {"content": json.dumps(found)}
    shown = as_observation({"image": vision.picture(0), "goal": "Save"})
    assert shown == {"content": '{"image": <image>, "goal": "Save"}', "images": [vision.image(0)]}


def test_a_judge_is_shown_the_images_unless_it_has_a_reference(train, pictured):
    def shown(**settings):
        with local_judge.serving(rules=lambda request: 5) as judge:
            train(**pictured(every=0, rewards=[{"judge": judge.url, **settings}], rl__iterations=1, overwrite=True))
        contents = [request.body["messages"][1]["content"] for request in judge.requests]
        return {isinstance(own, list) and own[0]["image_url"]["url"].startswith("data:image/png") for own in contents}

    assert shown() == {True}
    assert shown(images=False) == {False}


def test_a_reward_model_that_reads_only_text_is_said_to(train, pictured, tiny, caplog):
    train(**pictured(rewards=[{"model": tiny(labels=1)}], sampling__max_prompt_tokens=100, rl__iterations=1))
    assert caplog.text.count("scores responses without their images") == 1


def test_the_commands_take_images(cli, train, pictured, monkeypatch, vlm, charts):
    run = train(**pictured("gemma3", every=0, **GRPO)).run_dir
    page = (run / "report.html").read_text()
    assert page.count('<img src="data:image/jpeg;base64,') >= 3 + 4  # held-out prompts, and groups
    assert "img-src data:" in page
    assert "held-out prompts" in cli("eval", run)
    assert re.search(r"KL\(B \|\| A\): \d", cli("compare", vlm("gemma3"), run))
    assert "(16 x <image_soft_token>)" in cli("data", "data/rl.jsonl", "--for", "rl", "--model", run)

    Path("out").mkdir()
    cli("generate", run, "--output", "out/samples.jsonl", "--samples", 2)
    rows = kit.read_lines(Path("out/samples.jsonl"))
    assert re.fullmatch(r"\.\./data/pictures/\d+-0\.png", rows[0]["prompt"][0]["content"][0]["image"])
    assert f"{len(rows)} records, layout" in cli("data", "out/samples.jsonl", "--for", "rl", "--model", run)

    def reply(lines, status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return cli("chat", run, "--sampling.top_k", 1, status=status)

    shutil.copy("data/pictures/0-0.png", "my cat.png")
    first, second = (reply(f"/image {name}\nWhat is it?\n") for name in ("'my cat.png'", "data/pictures/1-0.png"))
    assert len({first, second, reply("What is it?\n")}) == 3
    assert "There is no file dog.png" in reply("/image dog.png\n", status=2)


@pytest.mark.parametrize(
    ("kind", "options", "slots"),
    [("idefics3", {"do_image_splitting": False}, 4), ("qwen2_5_vl", {"max_pixels": 256}, 4)],
)
def test_image_options_go_with_the_checkpoint_and_the_export(train, pictured, cli, kind, options, slots):
    run = train("sft", **pictured(kind, "sft", model__image_options=options)).run_dir
    checkpoint = sorted((run / "checkpoints").glob("0*"))[-1]
    cli("export", checkpoint, "--output", "again")
    for folder in (run / "model", "again", checkpoint):
        assert describe(str(folder)).processor.for_size((64, 64)).slots == slots
    ids = vision.own_inputs(vision.own_processor("again"), [vision.user("<image>", 2)])["input_ids"]
    assert (ids == describe("again").config.image_token_id).sum() == slots


def test_the_processors_template_is_used_where_the_tokenizers_has_no_images(train, pictured, vlm):
    folder = Path(shutil.copytree(vlm("qwen2_5_vl"), "model"))
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages[0].content }}"}))
    run = train("sft", **pictured(trainer="sft") | {"model__name": "model"}).run_dir
    assert (run / "model/chat_template.jinja").read_text() == template


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampling__server": "http://127.0.0.1:9"}, "Only the built-in sampler takes images"),
        ({"model__image_options": {"max_pixel": 9}}, "Did you mean .*max_pixels"),
        ({"model__train_vision": True, "datasets": ["builtin:additions"]}, "and data that has some"),
        ({"model__chat_format": "plain"}, "has no place for images"),
        ({"model__lora": {"export": "adapter"}}, "would load only on its text model"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(train, pictured, no_weights, settings, message):
    with pytest.raises(InputError, match=message):
        train(**pictured("qwen3_5", **settings))


def test_a_plain_family_that_places_images_otherwise_is_refused(
    train, pictured, monkeypatch, recipe, vlm, always_zooms
):
    monkeypatch.setattr("rlhf.models.vision.rows.has_grid_positions", lambda config: False)
    with pytest.raises(InputError, match=r"glm4v cannot be trained on images here \(its states differ"):
        train(**pictured("glm4v"))
    with pytest.raises(InputError, match="glm4v cannot be trained on images here"):
        train_with_zoom(recipe, vlm("glm4v"), vision.picture(7))


def test_a_text_run_needs_no_image_library_even_on_a_vision_model(config_file, vlm):
    """transformers imports Pillow wherever it is installed, so it is hidden here. So are the charts, which need it."""
    program = (
        "import sys; sys.modules['PIL'] = None; import rlhf, types; "
        "sys.modules['rlhf.reporting.charts'] = types.SimpleNamespace(charts=lambda runs: []); "
        "rlhf.train(sys.argv[1]); "
        "print([name for name in sys.modules if 'PIL.' in name or 'image_processing_qwen' in name])"
    )
    path = config_file(model__name=vlm("qwen3_vl"), **LIMITS)
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[]", done.stderr


@pytest.mark.long
def test_smolvlm_learns_to_count():
    first, *_, last = runpy.run_path(kit.ROOT / "examples/count_shapes.py")["main"]("run").metrics
    assert last["reward/mean"] > first["reward/mean"] + 0.15


def test_the_real_smolvlm_gets_the_ids_of_its_processor():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    chat, processor = describe(name).chat_format("auto", True), transformers.AutoProcessor.from_pretrained(name)
    record = vision.conversations()[-1]
    assert (
        chat.encode([chat.draft(record)])[0].ids
        == vision.own_inputs(processor, record.messages)["input_ids"][0].tolist()
    )
