import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rlhf.config import load_config
from rlhf.config.yaml_files import dump_yaml, parse_yaml
from rlhf.errors import InputError


def from_text(text, encoding="utf-8"):
    Path("my.yaml").write_bytes(text.encode(encoding))
    return load_config(["my.yaml"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_people_save_it(encoding):
    config = from_text(
        "seed: 010\r\nrl:\r\noptimizer: {lr: 1e-6}\r\noverwrite: Yes\r\ndatasets: [{path: café, lang: no}]\r\n",
        encoding,
    )
    assert (config.seed, config.optimizer.lr, config.overwrite, config.datasets[0].path, config.datasets[0].lang) == (
        10,
        1e-6,
        True,
        "café",
        ["no"],
    )


@given(
    st.recursive(
        st.text()
        | st.integers()
        | st.floats(allow_nan=False)
        | st.sampled_from(["1e3", "0x1f", "no", "007", "009", ".5e3", "1:30", None, True]),
        st.lists,
        max_leaves=5,
    )
)
def test_what_is_written_reads_back(value):
    text = dump_yaml({"key": value})
    assert parse_yaml(text, "text") == yaml.safe_load(text) == {"key": value}


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n"])
def test_what_each_scalar_means(directive):
    numbers = {"007": 7, "1_000": 1000, "0o17": 15, "-0x1F": -31, "1e3": 1000.0, ".5e3": 500.0, "1.": 1.0}
    texts = ["2024-01-02", "2024-01-02 10:00:00", "no", "1:30", "=", "0b11", "1_0.5", "_", "1_"]
    for text, value in (numbers | {text: text for text in texts}).items():
        assert repr(parse_yaml(f"{directive}key: {text}", "text")["key"]) == repr(value)


def test_merged_keys_yield_to_own_ones_and_keep_their_lines():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc:\n  x: 3\n  <<: [*a, *b]\n  <<: {007: 4}"
    merged = parse_yaml(text, "text")["c"]
    assert (merged, merged.lines) == ({"x": 3, "y": 1, "z": 2, "007": 4}, {"x": 4, "y": 1, "z": 2, "007": 6})


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}, *a{i}]}}\n" for i in range(25)),
        "a: &a [*a]",
        "a: &a {<<: *a}",
    ],
    ids=["merges", "a loop", "a loop of merges"],
)
def test_a_flood_is_refused(text):
    with pytest.raises(InputError, match="expands to over"):
        parse_yaml(text, "text")


def test_a_number_in_quotes_counts_where_a_number_is_wanted():
    config = from_text(
        "{seed: '0x10', optimizer: {lr: '1e-6', betas: ['0.5', 0.6]}, guards: {max_kl: '7'}, output_dir: '007',"
        " rewards: [{model: m, label: '1'}, {function: 'a:b', args: {n: '2'}}]}"
    )
    assert (config.seed, config.optimizer.lr, config.optimizer.betas) == (16, 1e-6, [0.5, 0.6])
    assert (config.guards.max_kl, config.output_dir) == (7, "007")
    assert (config.rewards[0].label, config.rewards[1].args) == ("1", {"n": "2"})
    assert from_text("method: {name: ppoconfig, num_rollouts: '32', cliprange: '0.3'}").rl.rollouts == 32
    with pytest.raises(InputError, match=re.escape("`rl.epochs` should be a valid integer, not 1.5")):
        from_text("rl: {epochs: '1.5'}")


@pytest.mark.parametrize(
    "text", ["rl:\n\xa0\xa0epochs: 1", "rl:\n  epochs:\xa01", "seed:\xa01\nrl: {}", "seed: 1\xa0", "rl: {lam:\xa01}"]
)
def test_a_no_break_space_is_named(text):
    with pytest.raises(InputError, match=r"line \d.* no-break space"):
        from_text(text)


def test_a_no_break_space_is_kept_in_text_with_a_warning_only_at_its_edge(caplog):
    assert from_text("output_dir: 5\xa0km").output_dir == "5\xa0km" and not caplog.text
    assert from_text("\noutput_dir: \xa0run").output_dir == "\xa0run"
    assert "my.yaml, line 2: holds a no-break space" in caplog.text
