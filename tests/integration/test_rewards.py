"""Rewards in a run, with published models and on public data."""

import kit
import pytest
import transformers
from pytest import approx
from reward_samples import SAMPLES, sample, scores, totals

from reward_models import rules
from rlhf.errors import InputError

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def test_rewards_are_summed_by_weight_and_each_is_logged(train):
    rewards = [
        kit.reward("letters", weight=2),
        {"function": "reward_models.rules:length", "args": {"target": 4}, "weight": -1},
    ]
    row = train(rewards=rewards).metrics[-1]
    for prefix in ("reward", "rollout_scores"):
        assert row[f"{prefix}/mean"] == approx(2 * row[f"{prefix}/parts/letters"] - row[f"{prefix}/parts/length"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("EleutherAI/pythia-14m", "has no scoring head"), (SENTIMENT, "labels NEGATIVE, POSITIVE. Pick one")],
)
def test_a_model_that_gives_no_single_score_is_refused_before_its_weights_load(no_weights, name, message):
    with pytest.raises(InputError, match=message):
        scores({"model": name})


def test_a_classifier_with_another_vocabulary_equals_scoring_the_text():
    direct = transformers.pipeline("text-classification", SENTIMENT, top_k=None)(
        [s.prompt.text + s.output for s in SAMPLES]
    )
    expected = [next(item["score"] for item in row if item["label"] == "POSITIVE") for row in direct]
    assert totals({"model": SENTIMENT, "label": "positive"}) == approx(expected, abs=1e-5)
    long = [sample("dull " * 900, " but wonderful, moving and great")]
    assert totals({"model": SENTIMENT, "label": 1, "max_tokens": 7}, samples=long)[0] > 0.99


def test_final_answer_on_gsm8k(real_data):
    answers = [row["answer"] for row in kit.read_lines(real_data / "gsm8k_test.jsonl")]
    values = [int(answer.rpartition("#### ")[2].replace(",", "")) for answer in answers]
    assert sum(rules.final_answer([f"That makes {value}." for value in values], answers)) == 1319
    assert sum(rules.final_answer([f"That makes {-value - 1}." for value in values], answers)) == 0
