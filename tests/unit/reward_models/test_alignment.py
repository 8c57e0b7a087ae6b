import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from reward_samples import CHAT

from reward_models.alignment import align


def test_scores_for_another_tokenization_are_aligned_by_character():
    spelled = [i for character in " the story" for i in CHAT.literal(character).ids]
    assert len(CHAT.literal(" the story").ids) < len(spelled) and len(CHAT.literal(" the").ids) == 1
    marks = np.zeros(len(CHAT.literal(" the story").ids) + 1)
    marks[[0, -2, -1]] = 1, 2, 5
    assert align(marks, [*spelled, 0], " the story", CHAT, sees_ids=False).tolist() == [0, 0, 0, 1, 0, 0, 0, 0, 0, 2, 5]


@given(st.lists(st.integers(2, 319), min_size=1, max_size=12))
def test_alignment_keeps_the_total(ids):
    text = CHAT.decode(ids)
    given_scores = np.arange(1.0, len(CHAT.literal(text).ids) + 1)
    aligned = align(given_scores, ids, text, CHAT, sees_ids=False)
    assert (len(aligned), aligned.sum()) == (len(ids), given_scores.sum())
