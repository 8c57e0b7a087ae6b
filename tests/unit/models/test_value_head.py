import kit
import numpy as np
import pytest
import torch

from rlhf.models.value_head import ValueHead, running_means
from rlhf.types import Tokens

NOTHING = np.empty(0, int)


def moved_head(vocabulary=320):
    head, generator = ValueHead(16, vocabulary), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in head.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator) * 0.1)
    return head


def states_of(batch):
    return torch.randn(sum(len(tokens.targets) for tokens in batch), 16, generator=torch.Generator().manual_seed(2))


def test_it_starts_at_0_and_alike_whatever_the_global_seed_which_it_leaves_alone():
    torch.manual_seed(1)
    before, first = torch.get_rng_state(), ValueHead(16, 320)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(2)
    torch.testing.assert_close(ValueHead(16, 320).state_dict(), first.state_dict(), atol=0, rtol=0)
    batch = kit.random_batch(0)
    assert not first(batch, states_of(batch), [NOTHING] * 5).any()


@pytest.mark.parametrize("seed", range(4))
def test_a_value_depends_on_neither_other_sequences_nor_its_own_token_and_later_ones(seed):
    head, batch = moved_head(), kit.random_batch(seed)
    hidden, answers = states_of(batch), [np.arange(index * 2) for index in range(5)]
    lengths = [len(tokens.targets) for tokens in batch]
    together = head(batch, hidden, answers).split(lengths)
    for tokens, states, answer, values in zip(batch, hidden.split(lengths), answers, together, strict=True):
        count = (len(states) + 1) // 2
        prefix = Tokens(np.append(tokens.ids[: tokens.targets[count - 1]], 7), tokens.targets[:count])
        torch.testing.assert_close(head([prefix], states[:count], [answer]), values[:count])


def test_no_gradient_reaches_the_policy_and_every_weight_has_one_even_with_no_answer():
    head, batch = moved_head(), kit.random_batch(0)
    hidden = states_of(batch).requires_grad_()
    head(batch, hidden, [NOTHING] * 5).sum().backward()
    assert hidden.grad is None and all(weight.grad is not None for weight in head.parameters())


def test_a_very_long_response_in_a_large_vocabulary_stays_finite_and_recalls_its_first_token():
    head, ids = moved_head(250_000).bfloat16(), np.random.default_rng(0).integers(250_000, size=40_000)
    batch = [Tokens.of([1], ids), Tokens.of([1], [5, *ids[1:]])]
    values = head(batch, states_of(batch[:1]).repeat(2, 1).bfloat16(), [np.array([249_999])] * 2)
    values.mean().backward()
    assert values.isfinite().all() and all(weight.grad.isfinite().all() for weight in head.parameters())
    assert abs(values[39_999] - values[-1]) > 1e-3


def test_running_means_by_hand():
    values, weights = torch.tensor([2.0, 6, 5, 1])[:, None, None], torch.tensor([1.0, 3, 2, 2])[:, None]
    assert running_means(values, weights, [2, 2]).flatten().tolist() == [2, 5, 5, 3]
