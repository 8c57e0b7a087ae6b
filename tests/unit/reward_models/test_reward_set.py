from pathlib import Path

import kit
import pytest
from reward_samples import SAMPLES, scores

from rlhf.errors import InputError


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (kit.reward("needs_answer"), r"needs `answer`.*Available: samples, prompts, outputs, .*tokenizer, Level"),
        (kit.reward("leters"), "Did you mean `letters`"),
        (kit.reward("letters", args={"scale": 1}), "takes no `scale`"),
        (kit.reward("reset"), "takes nothing to score"),
        ({"function": "missing.py:f"}, "there is no file"),
        ({"function": "broken.py:f"}, "failed on line 2 with ZeroDivisionError"),
        ({"function": "no_such_module:f"}, "No module named"),
        ({"function": "f"}, "should be written"),
        ({"triton": "localhost"}, "host:port/model"),
    ],
)
def test_a_wrong_reward_is_refused_before_any_weights_load(no_weights, spec, message):
    Path("broken.py").write_text("x = 1\n1 / 0")
    with pytest.raises(InputError, match=message):
        scores(spec)


def test_per_token_scores_go_to_their_tokens():
    found = scores({"function": "f"}, f=lambda output_ids: [list(range(len(ids))) for ids in output_ids])
    assert [result.per_token.tolist() for result in found] == [list(range(len(s.output_ids))) for s in SAMPLES]
