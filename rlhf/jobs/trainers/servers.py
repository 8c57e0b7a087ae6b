"""Checks the vLLM servers that a run will sample on, and sets up their pool."""

import importlib.util
import logging
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import torch

from rlhf.api_keys import ApiKey, default_key, named_key
from rlhf.config.schema import Config
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, Problems, brief
from rlhf.models.io.descriptions import Description, describe
from rlhf.models.io.frozen_precision import probe_texts
from rlhf.models.io.loading import adapted_skeleton
from rlhf.models.io.quantized import stored_method
from rlhf.models.structure import text_config
from rlhf.reporting.run_folder import RunFolder
from rlhf.rollout.calls import run_to_end
from rlhf.rollout.served.client import KEY_VARIABLE, Client, Fault, Rejected, release_of
from rlhf.rollout.served.nccl import NcclTransfer
from rlhf.rollout.served.pool import Pool, Transfer
from rlhf.rollout.served.weights import AdapterLayout, FolderTransfer, LoraTransfer, has_own_head
from rlhf.types import Json
from rlhf.world import World

log = logging.getLogger(__name__)

_CHECK_TIMEOUT = 30  # seconds, for each check
_PROBE_TOKENS = 128
_USUAL_STOP_STRINGS = 4  # vLLM's default limit
_UNTYING = [
    "--hf-overrides",
    '{"tie_word_embeddings": false}',
    "--model-loader-extra-config",
    '{"enable_weights_track": false}',
]
_DTYPES = {"torch.bfloat16": torch.bfloat16, "torch.float16": torch.float16}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass
class Servers:
    config: Config
    description: Description
    chat: ChatFormat
    world: World
    max_tokens: int
    _dtype: torch.dtype = torch.float32  # the dtype that the servers run in

    @cached_property
    def sync_method(self) -> str:
        """How weights reach the servers. LoRA works only if the server's files are the trainer's base model."""
        base, asked = self.description, self.config.sampling.server_weights
        is_plain = not (base.is_adapter or base.has_new_tokens or base.trained or base.in_memory)
        lora = self.config.model.lora
        is_uniform = lora and not (lora.rank_pattern or lora.alpha_pattern or lora.modules_to_save)
        fits = is_uniform and is_plain and not self.config.model.random_init
        if asked == "lora" and not (fits and self._adapter.suits_vllm):
            raise InputError(
                "`sampling.server_weights: lora` needs `model.lora` on an unchanged model, with one rank and alpha, no "
                "`modules_to_save`, and on both projections of any experts or on neither. Use folder."
            )
        return ("lora" if fits and self._adapter.suits_vllm else "folder") if asked == "auto" else asked

    @cached_property
    def _adapter(self) -> AdapterLayout:
        return AdapterLayout.of(adapted_skeleton(self.description, self.config.model, scores=False)[0])

    @property
    def _needs_untying(self) -> bool:
        """vLLM skips a tied head when it reloads, and may keep a copy of the old one."""
        config = self.description.config
        return self.sync_method != "lora" and getattr(config, "tie_word_embeddings", False) and has_own_head(config)

    @property
    def _sends_text_part(self) -> bool:
        """The trainer may hold no vision tower, and vLLM's direct reload refuses an update that leaves weights out."""
        return self.sync_method != "lora" and bool(self.description.config.sub_configs)

    @property
    def _stop_strings(self) -> int:
        return max(len(self.config.sampling.stop), len(self.config.eval_sampling.stop))

    @property
    def _shapes_logits(self) -> bool:
        """vLLM's raw log-probs leave out the temperature and the ban on ending early."""
        return self.config.sampling.temperature != 1 or self.config.sampling.min_new_tokens > 0

    def check(self, problems: Problems) -> None:
        if self.description.config.is_encoder_decoder:
            raise InputError("A server cannot sample for an encoder-decoder model. Remove `sampling.server`.")
        if self.description.has_new_tokens:
            raise InputError(
                f"This run adds tokens to {self.description.base}, which a server would lack. Start from a model that "
                "has them, such as the result of `rlhf sft`, or set `model.chat_format: plain`."
            )
        if stored_method(self.description.config) and self.sync_method != "lora":
            raise InputError(
                f"A server keeps {self.description.base} quantized, so only an adapter can go to it. Set `model.lora`, "
                "and leave `sampling.server_weights` at auto."
            )
        if self.config.model.quantize and self.sync_method != "lora":
            raise InputError("With `model.quantize`, only an adapter can go to a server. Use `server_weights: lora`.")
        if self.sync_method == "nccl" and not (self.world.backend.has_nccl and importlib.util.find_spec("vllm")):
            raise InputError("`sampling.server_weights: nccl` needs a GPU, and the server's vLLM installed here too.")
        folder = self.config.sampling.server_folder
        if folder and self.world.is_main and not Path(folder).expanduser().is_dir():
            raise InputError(f"`sampling.server_folder` {folder} is not a folder. Name one that the servers see too.")
        for settings in (self.config.sampling, self.config.eval_sampling):
            if not 0.01 <= settings.temperature <= 2:
                raise InputError(
                    f"vLLM samples at a `temperature` from 0.01 to 2, not {settings.temperature:g}. Change it."
                )
        for client in self._clients(_CHECK_TIMEOUT):
            try:
                run_to_end(self._check(client))
            except Fault as fault:
                problems.add(
                    f"The server {client.address} cannot be used: {fault}. Start it with: {self.command(client)}"
                )
            except Rejected as error:
                problems.add(str(error))
            finally:
                run_to_end(client.close())

    def command(self, client: Client) -> str:
        config, description, address = self.config, self.description, urlsplit(client.address)
        variables, flags = ["VLLM_SERVER_DEV_MODE=1"], ["--host", address.hostname, "--port", address.port or 80]
        flags += ["--max-model-len", self.max_tokens]
        flags += ["--revision", description.base_revision] if description.base_revision else []
        flags += ["--tokenizer", config.model.tokenizer] if config.model.tokenizer else []
        flags += ["--logprobs-mode", "processed_logprobs"] if self._shapes_logits else []
        flags += ["--weight-transfer-config", '{"backend": "nccl"}'] if self.sync_method == "nccl" else []
        flags += _UNTYING if self._needs_untying else []
        if self._stop_strings > _USUAL_STOP_STRINGS:
            variables.append(f"VLLM_MAX_STOP_STRINGS={self._stop_strings}")
        if self._sends_text_part:
            variables.append("VLLM_RELOAD_MODE=layerwise")
        if self.sync_method == "lora":
            variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
            needed = self._adapter.highest_rank
            max_rank = next((rank for rank in _LORA_RANKS if rank >= needed), needed)
            flags += ["--enable-lora", "--max-lora-rank", max_rank]
            flags += ["--enable-mixed-moe-lora-format"] if self._adapter.expert_ranks else []
        return " ".join([*variables, shlex.join(["vllm", "serve", description.base, *map(str, flags)])])

    def pool(self) -> Pool:
        settings, lora = self.config.sampling, self.config.model.lora
        clients, dtype = self._clients(settings.server_timeout), self._dtype
        transfer: Transfer = FolderTransfer(self._scratch, dtype, self.world)
        if self.sync_method == "lora" and lora:
            transfer = LoraTransfer(lora, self._adapter, self._scratch, self.world)
        elif self.sync_method == "nccl":
            transfer = NcclTransfer(clients, dtype, self.world)
        probe = [token for text in probe_texts(self.chat) for token in text][: min(_PROBE_TOKENS, self.max_tokens - 1)]
        return Pool(clients, transfer, probe, settings.server_timeout)

    def _clients(self, timeout: float) -> list[Client]:
        settings = self.config.sampling
        source = settings.server_api_key_env, "`sampling.server`", "sampling.server_api_key_env"
        return [
            Client(each, timeout, server_key(self.config, each, *source)) for each in dict.fromkeys(settings.server)
        ]

    async def _check(self, client: Client) -> None:
        model, tokenizer = await client.base_model(), self.chat.tokenizer
        self._check_release(await client.version())
        if (model.get("max_model_len") or self.max_tokens) < self.max_tokens:
            raise Fault(f"it takes {model['max_model_len']} tokens, and an episode may have {self.max_tokens}")
        try:
            await client.tag()
        except Fault as fault:
            raise Fault(f"it allows no weight updates ({fault})") from None
        text = "The 12 naïve cafés' menus:\n\n\t(π ≈ 3.14) 你好" + "".join(list(self.chat.control_ids)[-8:])
        ids = await client.ask("/tokenize", {"model": model["id"], "prompt": text, "add_special_tokens": False})
        if ids["tokens"] != tokenizer.encode(text, add_special_tokens=False):
            raise Fault(f"it serves {model.get('root')}, whose tokenizer is not this run's")
        self._check_model(str(model.get("root")))
        info = await client.ask("/server_info?config_format=json")
        try:
            self._check_settings(info["vllm_config"], info["vllm_env"])
        except (LookupError, TypeError) as error:
            raise Fault(f"/server_info is not that of vLLM 0.32 to 0.36 ({brief(error)})") from None

    def _check_release(self, release: tuple[int, ...] | None) -> None:
        oldest, need = (0, 32), "updating its weights"
        if self.sync_method == "nccl":
            oldest, need = (0, 33), "`server_weights: nccl`"
        elif self.sync_method == "lora" and self.description.config.model_type.startswith("qwen3_5"):
            oldest, need = (0, 33), "an adapter on this model"
        if release and release < oldest:
            raise Fault(f"it runs vLLM {_named(release)}, and {need} needs {_named(oldest)} or later")
        if release and self.sync_method == "nccl" and (own := release_of(version("vllm"))) and own != release:
            raise Fault(f"it runs vLLM {_named(release)}, and the sender that is installed here is {_named(own)}'s")

    def _check_model(self, name: str) -> None:
        """Compares only the configs. The weights are checked once the trainer has loaded its own."""
        try:
            theirs = self.description.config if name == self.description.base else describe(name).config
        except InputError:
            log.info("A server holds %s, which cannot be read from here. Its log-probs will be checked.", name)
            return
        for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "tie_word_embeddings"):
            if len({getattr(text_config(config), key, None) for config in (theirs, self.description.config)}) > 1:
                raise Fault(f"it serves {name}, whose `{key}` is not that of {self.description.base}")

    def _check_settings(self, settings: Json, variables: Json) -> None:
        mode, sampling = settings["model_config"]["logprobs_mode"], self.config.sampling
        fitting = {
            "raw_logprobs": not self._shapes_logits,
            "processed_logprobs": self._shapes_logits or not sampling.truncates,
        }
        if not fitting.get(mode):
            raise Fault(f"its `--logprobs-mode` is {mode}, which does not suit these `sampling` keys")
        if mode == "processed_logprobs" and sampling.truncates:
            log.warning("The server's log-probs are renormalised by top-p or top-k, so importance weights are below 1.")
        if self._stop_strings > (allowed := variables.get("VLLM_MAX_STOP_STRINGS", _USUAL_STOP_STRINGS)):
            raise Fault(f"it takes {allowed} stop strings, and the run has {self._stop_strings}")
        if self._sends_text_part and variables.get("VLLM_RELOAD_MODE", "layerwise") != "layerwise":
            raise Fault("it reloads only a complete model, and the run may send the text part alone")
        if self.sync_method == "lora":
            adapters, rank = settings["lora_config"] or {}, self._adapter.highest_rank
            if adapters.get("max_lora_rank", 0) < rank or not variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]:
                raise Fault(f"it takes no new adapter of rank {rank}")
            if self._adapter.expert_ranks and not adapters.get("enable_mixed_moe_lora_format"):
                raise Fault("it takes no adapter on stacked experts")
        if self._needs_untying and settings["model_config"]["hf_overrides"].get("tie_word_embeddings", True):
            raise Fault("its output head is tied to the embedding, and would go stale")
        if self.sync_method == "nccl" and not settings["weight_transfer_config"]:
            raise Fault("it has no transfer of weights set up")
        self._dtype = _DTYPES.get(settings["model_config"]["dtype"], torch.float32)

    @contextmanager
    def _scratch(self, tag: str) -> Iterator[Path]:
        if folder := self.config.sampling.server_folder:
            with tempfile.TemporaryDirectory(prefix="rlhf-weights-", dir=Path(folder).expanduser()) as own:
                yield Path(own)
        else:
            run = RunFolder(self.config.output_dir)
            with run.ledger.scratch(run.path / f"server_weights_{tag}.partial") as path:
                yield path


def server_key(config: Config, address: str, variable: str | None, user: str, setting: str) -> ApiKey:
    """Returns the key for one of the run's vLLM servers. `variable` is the value of the config's `setting`."""
    if variable:
        return named_key(variable, user)
    hosts = {urlsplit(each).hostname for each in config.vllm_servers}
    return default_key(KEY_VARIABLE, address, len(hosts) == 1, setting)


def _named(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))
