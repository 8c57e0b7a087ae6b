import pytest

from rlhf.config import load_config
from rlhf.config.datasets import named


def resolved(*datasets):
    return named(load_config([{"datasets": list(datasets)}]).datasets)


@pytest.mark.parametrize(
    ("datasets", "names"),
    [
        (
            ["data/math.jsonl.gz", "builtin:additions", "org/set-v1.5", "a.b.csv"],
            ["math", "additions", "set-v1.5", "a.b"],
        ),
        (["a/train.jsonl", "b/train.jsonl"], ["train", "train_2"]),
        ([{"path": "org/sums", "split": "train"}, {"path": "org/sums", "split": "test", "use": "eval"}], ["sums"] * 2),
        ([{"path": "sums.jsonl"}, {"path": "sums.jsonl", "tools": "add.py:add"}], ["sums", "sums_2"]),
    ],
)
def test_a_name_defaults_to_the_stem_and_tells_different_data_apart(datasets, names):
    assert [spec.name for spec in resolved(*datasets)] == names


def test_a_test_file_of_the_same_name_takes_its_data_sets_rewards():
    _, test = resolved({"path": "math.jsonl", "rewards": "correct"}, {"path": "t.jsonl", "name": "math", "use": "eval"})
    assert test.rewards == ["correct"]
