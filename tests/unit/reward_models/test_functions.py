import functools

import numpy as np
import pytest
import torch
from reward_samples import CHAT, totals


class Callable(torch.nn.Module):
    def forward(self, level):
        return torch.tensor(level, dtype=torch.bfloat16, requires_grad=True)[:, None]


@pytest.mark.parametrize(
    "function",
    [
        lambda samples, prompts, outputs: [
            (s == p + o) * (n + 1) for n, (s, p, o) in enumerate(zip(samples, prompts, outputs, strict=True))
        ],
        lambda samples: np.arange(1, len(samples) + 1),
        lambda level, /, unused=None: [np.float32(value) for value in level],
        lambda **kwargs: (
            [torch.tensor(value) for value in kwargs["Level"]] if kwargs["tokenizer"] is CHAT.tokenizer else None
        ),
        lambda *, messages, output_ids: [
            len(messages[0]) - 1,
            (messages[1][1]["content"] == " dull") * 2,
            3 * (output_ids[2] == [0]),
        ],
        functools.partial(lambda level, times: [[value * times] for value in level], times=1),
        Callable(),
    ],
)
def test_a_function_gets_what_it_names_and_may_return_any_sequence(function):
    assert totals({"function": "f"}, f=function) == [1, 2, 3]
