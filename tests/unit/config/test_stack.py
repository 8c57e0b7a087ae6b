import logging
import re
import shutil
from pathlib import Path

import kit
import pytest

from rlhf.config import catalog, load_config
from rlhf.config.catalog import Catalog
from rlhf.config.overrides import parse_flags
from rlhf.config.validation import all_keys
from rlhf.config.yaml_files import parse_yaml
from rlhf.errors import InputError
from rlhf.reporting.run_folder import RunFolder


def from_text(text, encoding="utf-8"):
    Path("my.yaml").write_bytes(text.encode(encoding))
    return load_config(["my.yaml"])


def test_every_preset_loads():
    presets = Catalog().presets
    assert {
        "defaults",
        "defaults_rlhf",
        "pythia_rlhf",
        "oasst_df_x1000",
        "oasst_export",
        "sentiment_demo",
        "small",
    } <= set(presets)
    for name in presets:
        assert load_config([name]).output_dir


def test_the_12b_stack_has_open_assistants_settings():
    config = load_config(["defaults,defaults_rlhf", "pythia_rlhf", "oasst_df_x1000"])
    rl, sampling = config.rl, config.sampling
    assert (config.seed, config.optimizer.lr, config.datasets[0].path) == (0xA1221F97, 1e-6, "toanbku/oa-df-x1000")
    assert (rl.kl_coef, rl.kl_target, rl.clip_range, rl.value_clip_range, rl.clip_reward, rl.rollouts) == (
        0.1,
        None,
        0.4,
        0.4,
        4,
        96,
    )
    assert (sampling.max_prompt_tokens + sampling.max_new_tokens, sampling.top_p) == (2032, 0.7)


def test_mappings_merge_deeply_lists_replace_and_flags_win():
    first = {"sampling": {"top_p": 0.5, "stop": ["a", "b"]}, "datasets": [{"path": "x", "size": 3}]}
    flags = parse_flags(
        [
            "--seed=0x10",
            "--output-dir",
            "007",
            "--datasets.0.path",
            "1e3",
            "--overwrite",
            "--no-hub.private",
            "--rewards.0.model",
            "m",
            "--optimizer.lr",
            "1e-6",
        ]
    )
    config = load_config([first, {"sampling": {"stop": ["c"]}, "seed": 1}], flags)
    assert (config.sampling.top_p, config.sampling.stop, config.seed, config.output_dir) == (0.5, ["c"], 16, "007")
    assert (config.datasets[0].path, config.datasets[0].size, config.overwrite, config.hub.private) == (
        "1e3",
        3,
        True,
        False,
    )
    assert (config.rewards[0].model, config.optimizer.lr, first["datasets"][0]["path"]) == ("m", 1e-6, "x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nrl:\n  rolouts: 3", "my.yaml, line 3: unknown key `rl.rolouts`. Did you mean `rl.rollouts`?"),
        ("rl: {batch_size: 3}", "Did you mean `rl.ptx.batch_size` or `train.batch_size`?"),
        ("rl: {}\nlearning_rate: 1", "Did you mean `optimizer.lr`?"),
        ("rl:\n  epochs: 1\n  epochs: 2", "my.yaml, line 3: duplicate key `epochs`, first given on line 2"),
        ("rl: {epochs: many}", "my.yaml, line 1: `rl.epochs` should be a valid integer, not 'many'"),
        ("rl: {epochs: true}", "`rl.epochs` should be a valid integer"),
        ("rl: {kl_target: 0}", "`rl.kl_target` should be greater than 0"),
        ("optimizer: {lr: .nan}", "`optimizer.lr` should be a finite number"),
        ("model: {precision: bf61}", "Did you mean `bf16`?"),
        ("sampling: {min_new_tokens: 99, max_new_tokens: 32}", "min_new_tokens (99) is above max_new_tokens (32)"),
        (
            "rewards:\n- {model: a}\n- {modle: b}",
            "line 3: unknown key `rewards.1.modle`. Did you mean `rewards.1.model`?",
        ),
        ("rewards: [{function: 'a:b', label: X}]", "`label` has no effect"),
        ("model: gpt2", "`model` should be a mapping"),
        ("rl:\n\tepochs: 1", "Indent with spaces"),
        ("learning_rate: 1e-6", "use the native keys of docs/config.md, such as `optimizer.lr`"),
        ("train: {total_steps: 9}", "is in trlx's dialect, which needs a `method` section"),
        ("- a", "expected `key: value` lines"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("seed: " + "[\n" * 5000, "my.yaml: expands to over"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)),
            "expands to over",
        ),
        ("seed: -1\nrl: {gamma: 2}", "2 problems"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_config_is_refused_with_its_place(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_text(text)


def test_own_sections_replace_presets_whole_and_say_so(caplog):
    Path("configs").mkdir()
    Path("configs/a.yaml").write_text("small: {seed: 5}\nshared: {seed: 1}\nsplit: {seed: 1}")
    Path("configs/b.yml").write_text("shared: {seed: 1}\nsplit: {seed: 2}")
    assert (load_config(["small"]).seed, load_config(["small"]).model.name, load_config(["shared"]).seed) == (
        5,
        None,
        1,
    )
    assert "a.yaml [small] replaces the preset" in caplog.text
    with pytest.raises(InputError, match=r"defined differently in .*a.yaml.*b.yml"):
        load_config(["split"])
    with pytest.raises(InputError, match="Did you mean `sentiment_demo`"):
        load_config(["sentiment-demo"])


def test_own_sections_beside_the_presets_replace_them_too(monkeypatch, caplog):
    """In a checkout, ./configs holds the presets as well."""
    shutil.copytree(catalog.PRESETS, "configs")
    monkeypatch.setattr(catalog, "PRESET_FILE", Path("configs/presets.yaml").resolve())
    Path("configs/team.yaml").write_text("small: {seed: 5}")
    assert (load_config(["small"]).seed, load_config(["small"]).model.name) == (5, None)
    assert "team.yaml [small] replaces the preset" in caplog.text
    assert list(catalog.Catalog().own) == ["small"]


def test_sections_may_be_named_after_trainers_and_other_tools_files_do_no_harm():
    Path("configs").mkdir()
    Path("configs/mine.yaml").write_text("sft: {output_dir: a}\nrl: {seed: 3}")
    assert load_config(["rl"]).seed == 3
    Path("configs/other.yaml").write_text("- !Ref x")
    assert from_text("seed: 4").seed == 4


def test_show_gives_each_values_source_and_is_itself_a_config(cli):
    printed = cli("configs", "show", "pythia_rlhf", "small", "--seed", "3")
    assert re.search(r"^seed: 3 +# --seed$", printed, re.M)
    assert re.search(r"kl_coef: 0.1 +# .*presets.yaml \[pythia_rlhf\], line \d+", printed)
    assert re.search(r"top_k: 0 +# default", printed)
    assert from_text(printed) == load_config(["pythia_rlhf", "small"], {"seed": 3})
    assert "sentiment_demo" in cli("configs")


def test_every_key_is_documented_once():
    common = (kit.ROOT / "docs/config.md").read_text().partition("## Derived defaults")[0]
    others = (kit.ROOT / "docs/keys.md").read_text().partition("## Presets")[0]
    documented = []
    for section in (common + others).split("\n## "):
        prefix = section.split("`")[1] + "." if section.startswith("`") else ""
        for cell in re.findall(r"^\| (`.*?) \|", section, re.M):
            documented += [prefix + name for name in re.findall(r"`(.*?)`", cell)]
    keys = {".".join(map(str, key)).replace(".0.", ".").replace("rl.ptx.datasets.", "datasets.") for key in all_keys()}
    sections = {key.rpartition(".")[0] for key in keys}
    assert len(documented) == len(set(documented))
    assert keys - sections <= set(documented) <= keys


FIRST_RELEASE = (Path(__file__).parents[2] / "fixtures/format_1/run/config.yaml").read_text()


def saved_again(config):
    RunFolder("saved").write_config(config, "id")
    return "saved/config.yaml"


def test_a_saved_config_does_not_overwrite():
    assert not load_config([saved_again(load_config([{"overwrite": True}]))]).overwrite
    assert not from_text(FIRST_RELEASE.replace("overwrite: false", "overwrite: true")).overwrite
    assert load_config(["my.yaml"], {"overwrite": True}).overwrite and from_text("overwrite: true").overwrite


def test_a_null_kl_limit_is_off_but_in_a_config_of_the_first_release():
    assert from_text(FIRST_RELEASE).guards.max_kl == "auto"
    assert load_config([parse_yaml(FIRST_RELEASE, "")]).guards.max_kl == "auto"
    assert from_text(FIRST_RELEASE.replace("max_kl: null", "max_kl: 7")).guards.max_kl == 7
    off = load_config(["my.yaml"], parse_flags(["--guards.max_kl", "null"]))
    assert off.guards.max_kl is load_config([saved_again(off)]).guards.max_kl is None
    assert from_text("guards: {max_kl: null}").guards.max_kl is None


def with_args(**args):
    return load_config([{"rewards": [{"function": "my.py:f", "args": args}]}])


def test_ordinary_arguments_are_saved_as_they_are():
    config = with_args(answer_token="####", think_token="<|think_2|>", token="good", mask="[REDACTED]", api_key=None)
    assert load_config([saved_again(config)]).rewards == config.rewards


@pytest.mark.parametrize(
    ("args", "key"),
    [
        ({"api_key": "hunter2"}, "api_key"),
        ({"judge_token": "hunter2-9f8e7d"}, "judge_token"),
        ({"headers": {"Authorization": "Bearer hunter2"}}, "headers.Authorization"),
        ({"urls": ["https://me:hunter2@example.com"]}, "urls.0"),
    ],
)
def test_a_secret_is_not_saved_and_a_rerun_asks_for_it(cli, args, key):
    path = saved_again(with_args(**args))
    assert "hunter2" not in Path(path).read_text() and "REDACTED" in cli("configs", "show", path)
    assert f"`--rewards.0.args.{key} VALUE`" in cli("rl", "--configs", path, status=2)
    assert "given" in str(load_config([path], {f"rewards.0.args.{key}": "given"}).rewards[0].args)
    assert "No repository is named" in cli("push", "saved/model", status=2)


def test_the_first_releases_placeholder_is_refused_wherever_it_is():
    text = FIRST_RELEASE.replace("args: {}", "args: {answer_token: REDACTED}").replace("prompts.txt", "s3://REDACTED@b")
    with pytest.raises(InputError, match=r"(?s)my.yaml, line 16: `datasets.0.path`.*`rewards.0.args.answer_token`"):
        from_text(text)


def test_escape_codes_in_names_do_not_reach_the_terminal(cli, capsys):
    Path("configs").mkdir()
    Path("configs/my.yaml").write_text('"a\\e[2J": {output_dir: "b\\e[2J\\x9b"}\n')
    Path("rows\x1b[2J.jsonl").write_text('{"prompt": "a", "\\u001b[2J": 1, "\\u001b[2J": 2}\n')
    logging.getLogger("rlhf").warning("a column \x1b[2J")
    printed = [capsys.readouterr().err, cli("configs"), cli("configs", "show", "a\x1b[2J")]
    printed.append(cli("data", "rows\x1b[2J.jsonl", "--json", status=2))
    assert all("[2J" in text and not {"\x1b", "\x9b"} & set(text) for text in printed)


@pytest.mark.parametrize(("then", "now"), [("grpo", "dapo"), ("gspo", "grpo"), ("cispo", "dr_grpo"), ("dapo", "dapo")])
def test_a_saved_config_under_another_algorithm_is_that_algorithm(then, now):
    earlier = load_config([{"rl": {"algorithm": then, "clip_range": 0.11}}])
    Path("run").mkdir()
    RunFolder("run").write_config(earlier, "id")
    expected = load_config([{"rl": {"algorithm": now, "clip_range": 0.11}}]).rl.model_dump()
    for source in ("run/config.yaml", earlier):
        assert load_config([source], {"rl.algorithm": now}).rl.model_dump() == expected
        assert load_config([source], {"rl.algorithm": now, "rl.kl_coef": 0.05}).rl.kl_coef == 0.05
