import json
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from conversations import assistant, openings, user

from rlhf.config.schema import Dataset
from rlhf.data.corpus import Corpus, Source


def test_the_split_seed_changes_the_split_but_not_what_counts_as_the_same_prompt():
    Path("a.txt").write_text("\n".join(map(str, range(200))))
    Path("b.txt").write_text("\n".join(map(str, range(100))))
    first, second = (openings([{"path": "a.txt", "val_split": 0.3, "split_seed": seed}])[1] for seed in (0, 1))
    assert 40 < len(second) < 80 and len(set(first) & set(second)) < 30
    assert min(map(int, openings([{"path": "a.txt", "split_seed": 1}, {"path": "b.txt", "use": "eval"}])[0])) >= 100


def test_data_sets_mix_by_fraction_and_size():
    for name in "abc":
        Path(f"{name}.txt").write_text("\n".join(f"{name}{number}" for number in range(100)))
    specs = [
        {"path": "a.txt", "fraction": 0.25, "val_split": 0},
        {"path": "b.txt", "size": 7, "val_split": 0.5, "max_val": 4},
        {"path": "c.txt", "use": "eval"},
    ]
    assert [Counter(text[0] for text in part) for part in openings(specs)] == [{"a": 25, "b": 7}, {"b": 4, "c": 100}]


def test_a_file_does_not_have_to_fit_in_memory():
    Path("large.json").write_text(json.dumps([{"prompt": f"{number} " + "word " * 2000} for number in range(3000)]))
    tracemalloc.start()
    corpus = Corpus([Source(Dataset(path="large.json"))], "rl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corpus.tallies[0].records == 3000 and peak < Path("large.json").stat().st_size / 5


def test_data_made_from_a_training_part_still_holds_out_its_share():
    Path("all.txt").write_text("\n".join(map(str, range(400))))
    Path("made.txt").write_text("\n".join(openings([{"path": "all.txt", "val_split": 0.25}])[0]))
    assert 30 < len(openings([{"path": "made.txt", "val_split": 0.15, "split_seed": 1}])[1]) < 60
    assert 30 < len(openings([{"path": "made.txt", "val_split": 0.15}])[1]) < 60


@pytest.mark.parametrize("change", [{"weight": 0}, {"reasoning_content": "Hm."}])
def test_an_edit_beside_the_texts_changes_the_second_fingerprint(change):
    def corpus(first_reply):
        rows = [{"messages": [user("q"), first_reply, user("q2"), assistant("b")]}]
        return Corpus([Source(Dataset(path="rows"), rows)], "sft")

    before, after = corpus(assistant("a")), corpus(assistant("a") | change)
    assert before.fingerprint == after.fingerprint and before.detail_fingerprint != after.detail_fingerprint
