"""What a server's reply must be, and what each release of vLLM asks of a run."""

import abc
import functools
import itertools
import sys
import types
from collections import namedtuple

import kit
import pytest
import torch
from vllm_servers import StandIn

import rlhf
from rlhf.config.lora import Lora
from rlhf.config.schema import Model
from rlhf.jobs.trainers.servers import Servers
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.io.streaming import merged_weights
from rlhf.models.weights import tuning
from rlhf.rollout.served.client import Client
from rlhf.rollout.served.nccl import NcclTransfer
from rlhf.world import World

GRPO = {"rl": {"algorithm": "grpo", "iterations": 2, "rollouts": 8, "epochs": 1}, "train__eval_size": 2}


@pytest.fixture
def server(request, tiny):
    def start(kind="llama", **changes):
        request.addfinalizer((started := StandIn(tiny(kind, spare_rows=0, **changes), untied=False)).close)
        return started

    return start


@pytest.fixture
def served(train):
    return lambda server, **more: train(**GRPO | {"model__name": server.folder, "sampling__server": server.url} | more)


def spoil(server, change, numbers):
    complete, count = server.complete, itertools.count()

    def spoiled(**request):
        if "token_ids" in (reply := complete(**request)) and next(count) in numbers:
            change(reply, reply["token_ids"], reply["logprobs"]["token_logprobs"])
        return reply

    server.complete = spoiled


def ending_early(reason):
    def change(reply, ids, logprobs):
        ids[:], logprobs[:], reply["finish_reason"] = [7, 8], [-5.0, -5.0], reason

    return change


def test_a_response_that_the_server_cut_short_counts_as_cut(server, served):
    spoil(cutting := server(), ending_early("length"), range(10**6))
    last = served(cutting).metrics[-1]
    assert (last["rollout/length"], last["rollout/finished"], last["rollout/cut"]) == (2, 0, 1)


def test_a_reply_that_cannot_be_true_is_asked_for_again(server, served, caplog):
    served(server(), output="calm")
    changes = iter(
        [
            lambda reply, ids, logprobs: logprobs.__setitem__(0, float("nan")),
            lambda reply, ids, logprobs: logprobs.__setitem__(0, 3.0),
            lambda reply, ids, logprobs: logprobs.pop(),
            lambda reply, ids, logprobs: ids.__setitem__(0, -1),
            lambda reply, ids, logprobs: ids.__setitem__(0, 1.5),
            lambda reply, ids, logprobs: ids.__setitem__(0, 10**6),
            ending_early("stop"),
            ending_early("abort"),
        ]
    )
    spoil(faulty := server(), lambda *reply: next(changes)(*reply), range(3, 19, 2))
    assert served(faulty).metrics[-1]["guards/rollbacks"] == 0 and next(changes, None) is None
    assert kit.read_lines("run/rollouts.jsonl") == kit.read_lines("calm/rollouts.jsonl") and "sent again" in caplog.text


def test_a_request_that_is_refused_is_not_sent_again(server, served):
    (refusing := server()).before = lambda path, count: 400 if path == "/collective_rpc" else None
    with pytest.raises(rlhf.RunError, match="refuses a request: /collective_rpc answered HTTP 400"):
        served(refusing)
    assert refusing.paths.count("/collective_rpc") == 1


def test_preflight_finds_what_the_server_would_refuse_later(server, served, no_weights):
    with pytest.raises(rlhf.InputError, match=r"takes 4 stop strings.*VLLM_MAX_STOP_STRINGS=5 vllm serve"):
        served(server(), evaluation__stop=list("abcde"))
    with pytest.raises(rlhf.InputError, match=r"from 0\.01 to 2"):
        served(server(), sampling__temperature=2.5)
    with pytest.raises(rlhf.InputError, match=r"stacked experts.*--max-lora-rank 16 --enable-mixed-moe-lora-format"):
        served(server("qwen3_moe"), model__lora={})
    (old := server()).version = "0.31.1"
    with pytest.raises(rlhf.InputError, match=r"vLLM 0\.31, and updating its weights needs 0\.32"):
        served(old)
    old.version, old.folder = "0.32.0+cpu", kit.make_model("hybrid", "qwen3_5")
    with pytest.raises(rlhf.InputError, match=r"an adapter on this model needs 0\.33"):
        served(old, model__lora={})


def test_gemma_2_is_sent_no_head(server, served):
    assert served(server("gemma2"), optimizer__lr=3e-3).metrics[-1]["policy/sampler_drift"] < 1e-3


@pytest.mark.parametrize("way", ["auto", "folder"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_lora_on_experts_arrives_with_the_default_targets(server, served, caplog, kind, way):
    (experts := server(kind)).lora_config["enable_mixed_moe_lora_format"] = True
    last = served(experts, model__lora={}, sampling__server_weights=way, optimizer__lr=1e-2).metrics[-1]
    assert last["policy/sampler_drift"] < 1e-3 < abs(last["policy/kl"])
    assert ("/v1/load_lora_adapter" in experts.paths) == (way == "auto")
    assert "replays the routing of its own first pass" in caplog.text and "policy/rerouted" in last


def test_a_server_with_quantized_weights_takes_only_an_adapter(server, served):
    (small := server()).folder = kit.make_model("small", "llama", quantization_config={"quant_method": "fp8"})
    with pytest.raises(rlhf.InputError, match="small quantized, so only an adapter can go to it"):
        served(small)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("granitemoe", "all-linear"),
        ("gpt_oss", "all-linear"),
        ("qwen3_moe", "all-linear"),
        ("llama", ["embed_tokens", "q_proj"]),
    ],
)
def test_the_merged_weights_that_are_sent_are_pefts(tiny, kind, targets):
    model, lora = loading.load_language_model(describe(tiny(kind))), Lora(target_modules=targets)
    wrapper = tuning.add_lora(model, lora, Model(lora=lora))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    ours = {name: weight.clone() for name, weight in merged_weights(model)}
    wrapper.merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(ours, kit.load_file("merged/model.safetensors"))


@pytest.mark.parametrize(
    ("addresses", "named", "is_sent"),
    [
        (["http://127.0.0.1:1", "http://127.0.0.1:2"], None, True),
        (["https://gpu.invalid"], None, True),
        (["http://gpu.invalid"], None, False),
        (["https://a.invalid", "https://b.invalid"], None, False),
        (["http://a.invalid", "http://b.invalid"], "VLLM_API_KEY", True),
    ],
)
def test_a_key_that_was_not_named_goes_to_one_host_and_not_in_the_clear(recipe, monkeypatch, addresses, named, is_sent):
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key-2")
    servers = Servers(recipe(sampling__server=addresses, sampling__server_api_key_env=named), None, None, None, 1)
    keys = [client._key for client in servers._clients(1)]
    assert len(keys) == len(addresses)
    assert all(bool(key.value) == is_sent == ("server_api_key_env" not in key.advice) for key in keys)


def test_the_key_reaches_a_server_on_this_machine(server, served, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key-2")
    served(local := server(), rl__iterations=1)
    assert local.keys == {"Bearer made-up-key-2"}


def test_the_nccl_sender_gets_a_source_of_the_form_that_vllm_0_33_and_later_ask_for(server, monkeypatch, cpu):
    received = {}

    class WeightSource(abc.ABC):
        @property
        @abc.abstractmethod
        def metadata(self): ...

    def trainer_init(info, *, client, source):
        assert isinstance(source, WeightSource) and isinstance(type(source).metadata, functools.cached_property)

        def send_weights():
            for declared, (name, tensor) in zip(source.metadata, source.iter_full(), strict=True):
                assert declared == (name, tensor.dtype, tensor.shape)
                received[name] = tensor

        return types.SimpleNamespace(send_weights=send_weights, shutdown=received.clear)

    modules = {
        "base": {"WeightSource": WeightSource, "ParamMeta": namedtuple("ParamMeta", "name dtype shape")},
        "clients": {"HTTPVLLMWeightSyncClient": lambda *_: None},
        "nccl_engine": {
            "NCCLTrainerInitInfo": dict,
            "NCCLTrainerWeightTransferEngine": types.SimpleNamespace(trainer_init=trainer_init),
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, f"vllm.distributed.weight_transfer.{name}", types.SimpleNamespace(**members))
    model, transfer = (
        kit.plain((target := server()).folder),
        NcclTransfer([Client(target.url, 30)], torch.bfloat16, World(cpu)),
    )
    for update in (1, 2):
        model.lm_head.weight.data.fill_(update)
        transfer.publish(model, torch.Tensor.detach, f"run-{update}", None)
        assert target.tag == f"run-{update} unchecked"
        torch.testing.assert_close(received, {name: p.bfloat16() for name, p in model.state_dict().items()})
    transfer.close()
    assert not received
