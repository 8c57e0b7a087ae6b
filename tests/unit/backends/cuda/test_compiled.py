"""The functions that a GPU compiles, against autograd and the reference code."""

import functools

import pytest
import torch
from torch.testing import assert_close

from rlhf.backends import backend_for, layer_math
from rlhf.backends.base import Backend
from rlhf.backends.cuda import compiled, logits
from rlhf.rollout.draws import draw, noise_size

close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(params=["eager", pytest.param("inductor", marks=pytest.mark.long)])
def call(request, monkeypatch):
    """Calls a function through the real tracer. Only the long tests wait for its kernels, which are the CPU's."""
    torch.manual_seed(0)
    monkeypatch.setattr(compiled, "_variants", {})
    if request.param == "eager":
        monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)

    def twice(function, *arguments):
        """The second call skips the tracer, and must use its own tensors."""
        others = [torch.rand_like(each) if getattr(each, "dtype", 0) == torch.float32 else each for each in arguments]
        compiled.run_compiled(function, tuple(others), usual_rows=8192)
        return compiled.run_compiled(function, arguments, usual_rows=8192)

    return twice


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_the_norm_and_its_gradient(call):
    (hidden, branch, weight), upstream = leaves((5, 16), (5, 16), 16), torch.randn(2, 5, 16)
    total = hidden + branch
    normed = torch.nn.functional.rms_norm(total, [16], weight + 1, 1e-3)
    close(call(layer_math.add_norm, hidden, branch, weight, 1e-3, 1.0, torch.float32), (total, normed))
    found = call(layer_math.add_norm_backward, *upstream, total, weight, 1e-3, 1.0, torch.float32, True)
    close(found, torch.autograd.grad((normed, total), (hidden, branch, weight), upstream.unbind()))


def test_the_rotation_and_its_gradient(call, cpu):
    (heads, *weights), angles, upstream = leaves((5, 6, 8), 8, 8), torch.randn(5, 1, 3), torch.randn(5, 8, 8)
    tables, parts = (angles.cos(), angles.sin()), [part.contiguous() for part in upstream.split([4, 2, 2], 1)]
    normed = torch.nn.functional.rms_norm(heads, [8], eps=1e-3) * torch.stack([weights[0]] * 4 + [weights[1]] * 2)
    Backend(cpu).copy_rotated([normed.detach()] * 3, expected := torch.empty(3, 5, 6, 8), *tables, 1.0)
    close(call(layer_math.rotate_heads, heads, *tables, *weights, 4, 1e-3, 0.0), expected[0])
    right = torch.autograd.grad(layer_math.rotated(normed, *tables), (heads, *weights), upstream[:, :6])
    for_heads, by_head = call(layer_math.rotate_heads_backward, *parts, heads, *tables, *weights, 1e-3, 0.0, True)
    close((for_heads, by_head[:4].sum(0), by_head[4:].sum(0)), (torch.cat([right[0], parts[2]], 1), *right[1:]))


@pytest.mark.parametrize("activation", layer_math.GATES)
def test_the_gate_and_its_gradient(call, activation):
    from transformers.activations import ACT2FN

    (inputs,), upstream = leaves((5, 16)), torch.randn(5, 8)
    close(call(layer_math.gate, inputs, activation), expected := ACT2FN[activation](inputs[:, :8]) * inputs[:, 8:])
    close(
        call(layer_math.gate_backward, upstream, inputs, activation), *torch.autograd.grad(expected, inputs, upstream)
    )


def test_scores_and_divergences(call, cpu):
    sides, targets, floors = torch.randn(2, 5, 40) * 3 + 100, torch.arange(5), torch.tensor([0, 0.01, 0.1, 0.5, 1])
    sides[..., -2:] = -torch.inf
    found = call(logits.divergences, *sides, targets[:, None], floors[:, None], torch.tensor(2.0))
    close(found, Backend(cpu).divergences_(sides.clone(), 40, targets, floors, 0.5))
    expected, _ = Backend(cpu).score_(twin := sides[0].clone(), targets[:, None], 0.5, True)
    picked, *normalisers = call(logits.score, ours := sides[0].clone(), targets[:, None], torch.tensor(2.0))
    call(logits.probabilities_, ours, *normalisers, torch.tensor(2.0))
    close(picked[:, 0], expected)
    close(ours, twin + torch.eye(5, 40))


@pytest.mark.parametrize("width", [256, 300])
def test_a_draw_from_the_logits_is_that_from_the_probabilities(call, width):
    scores, noise = torch.randn(200, width) * 2, torch.empty(200, noise_size(width)).exponential_()
    scores[:, 250:] = -torch.inf
    tokens, logprobs = call(logits.draw, scores, noise, 0.7, 128)
    assert torch.equal(tokens, draw((scores / 0.7).softmax(-1), noise))
    close(logprobs, (scores / 0.7).log_softmax(-1)[range(200), tokens])


def test_any_number_of_tokens_shares_one_compilation_and_shapes_have_no_limit(call):
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for rows, width in [(5, 4), (1, 4), (2, 4), (64, 4), (5, 6)]:
            close(call(layer_math.gate, inputs := torch.randn(rows, width), "silu"), layer_math.gate(inputs, "silu"))
    assert len(compiled._variants) == 2


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.9, 0.999])
def test_top_p_keeps_what_a_sort_keeps(gpu, top_p):
    torch.manual_seed(0)
    rows = (torch.randn(6, 500) * torch.tensor([0, 0.01, 1, 3, 10, 100])[:, None]).round(decimals=1).softmax(-1)
    ordered = rows.double().sort(descending=True).values
    is_needed = ordered.cumsum(-1) - ordered < top_p * ordered.sum(-1, keepdim=True)
    expected = ordered.where(is_needed, 1).amin(-1).float()
    cutoffs = backend_for().keep_nucleus_(kept := rows.to(gpu), top_p)
    assert torch.equal(cutoffs.cpu(), expected) and torch.equal(kept.cpu(), rows * (rows >= expected[:, None]))
