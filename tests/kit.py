"""Tiny models, sample data and ways to start the program, for the tests to share."""

import functools
import importlib.util
import json
import os
import platform
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from rlhf.config.objectives import OBJECTIVES
from rlhf.data.order import Seeds
from rlhf.data.readers.builtin import review_openers
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.prediction import Distribution
from rlhf.models.weights.precision import FP32
from rlhf.types import Tokens

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
REWARDS = Path(__file__).with_name("sample_rewards.py")
HAS_DEEPSPEED = bool(importlib.util.find_spec("deepspeed"))
REWARD_METHODS = [name for name in OBJECTIVES if name != "distill"]
EOS = "<|endoftext|>"
PROMPTS = [" ".join([opener] * (1 + index % 3)) for index, opener in enumerate(review_openers()[::29])]
CHATS = [{"prompt": prompt, "completion": " good" * (1 + index % 4)} for index, prompt in enumerate(PROMPTS)]
PAIRS = [
    {"prompt": prompt, "chosen": " the story", "rejected": " zzz" * (1 + i % 3)} for i, prompt in enumerate(PROMPTS)
]

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_GATED = _SMALL | {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt_neox": _SMALL | {"intermediate_size": 48, "hidden_dropout": 0.3, "attention_dropout": 0.3},
    "gpt2": _SMALL,  # its dropout is on by default
    "llama": _GATED,
    "mistral": _GATED | {"sliding_window": None},
    "qwen2": _GATED,
    "qwen3": _GATED | {"head_dim": 16},
    "gemma2": _GATED | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 1.0},
    "opt": _SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    "bart": {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
        "decoder_start_token_id": 1,
        "forced_eos_token_id": None,
    },
}


# Families that only some tests need.
OTHER_ARCHITECTURES = {
    "qwen3_moe": _GATED
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True},
    "mixtral": _GATED | {"num_local_experts": 4},
    "granite": _GATED,
    "granitemoe": _GATED | {"num_local_experts": 4},
    "gpt_oss": _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "llama4_text": _GATED | {"head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 48},
    "gemma3": _GATED | {"head_dim": 8, "sliding_window": 4},
    "gemma3_text": _GATED
    | {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _GATED | {"sliding_window": 4},
    "olmo2": _GATED,
    "qwen3_5": _GATED
    | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_VISION_CONFIGS = {
    "gemma3": _VISION | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
    "qwen3_5": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


def make_tokenizer(size=320):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained_bpe(size)), eos_token=EOS)


@functools.cache
def _trained_bpe(size):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[EOS, "<|padding|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(review_openers(), trainer)
    return backend.to_str()


def make_model(folder, kind="gpt_neox", labels=None, tokens=320, spare_rows=3, seed=0, **changes):
    """Saves a model with random weights that are large enough for its distributions to be far from uniform."""
    torch.manual_seed(seed)
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1, "initializer_range": 0.15}
    values = {"vocab_size": tokens + spare_rows} | ids | (ARCHITECTURES | OTHER_ARCHITECTURES)[kind] | changes
    nested = {"text_config": values, "vision_config": _VISION_CONFIGS[kind]} if kind in _VISION_CONFIGS else None
    config = transformers.AutoConfig.for_model(kind, **nested or values)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForImageTextToText if nested else auto
    if labels:
        config.num_labels, auto = labels, transformers.AutoModelForSequenceClassification
    auto.from_config(config).save_pretrained(folder)
    make_tokenizer(tokens).save_pretrained(folder)
    return str(folder)


def stored_in(dtype, folder, copy):
    """A copy of a tiny model in a folder of its own."""
    plain(folder, dtype).save_pretrained(copy)
    describe(folder).tokenizer.save_pretrained(copy)
    return str(copy)


def random_batch(seed, count=5, vocabulary=320):
    """Uneven prompts and responses, with the EOS and pad ids among their tokens."""
    random = np.random.default_rng(seed)

    def ids(longest):
        return [int(i) * (random.random() > 0.2) for i in random.integers(vocabulary, size=random.integers(1, longest))]

    return [Tokens.of(ids(40), ids(12)) for _ in range(count)]


def plain_logits(model, tokens):
    """What transformers itself predicts for the targets of one unpadded sequence."""
    ids = torch.tensor(tokens.ids).long()[None]
    if model.config.is_encoder_decoder:
        return model(input_ids=ids[:, : tokens.targets[0]], labels=ids[:, tokens.targets[0] :]).logits[0]
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, tokens.targets - 1]


def load(name, choice=FP32):
    return loading.as_language_model(loading.load_language_model(describe(name), choice.weight_dtype), choice)


def plain(name, dtype=torch.float32):
    auto = (
        transformers.AutoModelForSeq2SeqLM
        if describe(name).config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )
    return auto.from_pretrained(name, dtype=dtype, attn_implementation="eager").eval()


def plain_logprobs(model, batch, temperature=1.0, vocabulary=320):
    rows = [
        (plain_logits(model, t)[:, :vocabulary] / temperature).log_softmax(-1)[range(len(t.targets)), t.ids[t.targets]]
        for t in batch
    ]
    return torch.cat(rows)


def gradient_error(ours, theirs):
    mine, right = ([p.grad for p in model.parameters() if p.grad is not None] for model in (ours, theirs))
    norms = [(torch.dist(a.double(), b), b.norm(dtype=torch.float64)) for a, b in zip(mine, right, strict=True)]
    error, size = torch.tensor(norms).norm(dim=0)
    return float(error / size)


def comparison_with(theirs, batch, vocabulary=320):
    """Gives a model's mean error in the log-probs, and relative error in the gradient of a loss that is not linear."""
    weights = torch.randn(sum(len(tokens.targets) for tokens in batch), generator=torch.Generator().manual_seed(0))
    expected = plain_logprobs(theirs, batch, 0.7, vocabulary)
    (3 * (weights * (expected / 9).exp()).sum()).backward()

    def errors(ours):
        loss, logprobs = ours(batch).loss(
            Distribution(vocabulary, 0.7), lambda chunk, rows: (weights[rows] * (chunk / 9).exp()).sum()
        )
        (3 * loss).backward()
        return float((logprobs - expected.detach()).abs().mean()), gradient_error(ours.model, theirs)

    return errors


def compare_with_plain(ours, theirs, batch, vocabulary=320):
    return comparison_with(theirs, batch, vocabulary)(ours)


@functools.cache
def comparison_for(folder, seed, count=5):
    """transformers takes one sequence at a time, so tests share its result."""
    return comparison_with(plain(folder), random_batch(seed, count))


@torch.no_grad()
def decoding_error(ours, theirs, batch, steps=6):
    """Feeds each sequence's last tokens one at a time, after a prefill of the rest."""
    sequences = [tokens.ids.tolist() for tokens in batch if len(tokens) > steps]
    decoder = ours.decoder(len(sequences), max(map(len, sequences)))
    decoder.add([ids[: 1 - steps] for ids in sequences])
    found = torch.stack(
        [decoder.step(column)[1] for column in torch.tensor([ids[-steps:] for ids in sequences]).t().to(ours.device)], 1
    )
    expected = torch.stack([theirs(input_ids=torch.tensor([ids])).logits[0, -steps:] for ids in sequences])
    return float((found.cpu().log_softmax(-1) - expected.log_softmax(-1)).abs().max())


def matrix(random, rows, columns, transposed=False):
    """A view into NaNs, so that reading or writing outside it shows."""
    if transposed:
        return matrix(random, columns, rows).t()
    view = torch.full((rows + 2, columns + 3), torch.nan)[1:-1, 1:-2]
    return view.copy_(torch.tensor(random.normal(size=(rows, columns))))


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def reward(name, /, **options):
    return {"function": f"{REWARDS}:{name}", **options}


def weights(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def largest_gap(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    return max(float((first[name].float() - second[name].float()).abs().max()) for name in first)


def untimed(run):
    """A run's metrics, without those that depend on the clock."""
    rows = read_lines(Path(run) / "metrics.jsonl")
    return [{key: value for key, value in row.items() if not key.startswith(("time/", "throughput/"))} for row in rows]


def first_step(loop):
    """The terms of the first optimizer step, and the iteration's metrics. No step is taken."""
    steps = []
    result = loop.algorithm.run_round(0, Seeds(0), loop.engine.unsharded, steps.append)
    return steps[0], result.metrics


def episodes_of(term):
    return [sequence.episode for sequence in term.examples]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def need_deepspeed():
    if not HAS_DEEPSPEED:
        # It is installed with the toolkit there, so its absence is a fault.
        assert platform.system() != "Linux", "DeepSpeed is not installed"
        pytest.skip("DeepSpeed is installed only on Linux")


def launcher(config=ROOT / "configs/accelerate_config.yaml", ranks=2, bin_folder=BIN):
    if "DEEPSPEED" in Path(config).read_text():
        need_deepspeed()
    return [
        bin_folder / "accelerate",
        "launch",
        "--config_file",
        config,
        "--num_processes",
        ranks,
        "--main_process_port",
        free_port(),
    ]


def start(command, cwd=ROOT, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, start_new_session=True, **pipes)


def finish(process, status=0):
    """Waits for a process, checks its exit status, and returns what it printed."""
    try:
        output, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == status, output[-6000:]
    return output


def run(command, status=0, **options):
    return finish(start(command, **options), status)


def long(*cases):
    """Parameters that only `make test-long` runs."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long) for case in cases]
