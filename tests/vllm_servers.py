"""A stand-in that speaks vLLM's protocol over our own sampler, and the real server behind the same few methods."""

import copy
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import kit
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from rlhf.config.schema import Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.jobs.trainers.servers import _UNTYING
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.prediction import Distribution
from rlhf.models.weights.precision import FP32
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.types import Tokens

DEV_PATHS = ("/weight_info", "/update_weight_version", "/collective_rpc", "/reset_prefix_cache", "/server_info")


class StandIn:
    """`before(path, count)` runs at each request, and may return a status to answer with, or "drop"."""

    def __init__(self, folder, untied=True, dev_mode=True):
        self.folder, self.dev_mode, self.untied = folder, dev_mode, untied
        self.chat, self.lock, self.paths = ChatFormat(describe(folder).tokenizer), threading.RLock(), []
        self.version, self.lora_config, self.keys = "0.36.0", {"max_lora_rank": 16}, set()
        self.variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True, "VLLM_MAX_STOP_STRINGS": 4}
        self.has_head = describe(folder).config.model_type != "gemma2"
        self.before, self.takes = lambda path, count: None, lambda name: True
        self.restart()
        self.http = _Server(("127.0.0.1", 0), _Handler)
        self.http.stand_in, self.url = self, f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=[0.02], daemon=True).start()

    def restart(self):
        with self.lock:
            model = kit.plain(self.folder)
            if self.has_head:
                model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * (not self.untied))
            self.models, self.tag = {self.folder: loading.as_language_model(model, FP32)}, "default"

    def close(self):
        self.before = lambda path, count: "drop"
        self.http.shutdown()
        self.http.server_close()

    def answer(self, path, body):
        if path in DEV_PATHS and not self.dev_mode:
            return 404
        match path:
            case "/v1/models":
                return {"data": [{"id": self.folder, "root": self.folder, "max_model_len": 128}]}
            case "/server_info":
                settings = {"model_config": {"logprobs_mode": "raw_logprobs", "dtype": "torch.float32"}}
                settings["model_config"]["hf_overrides"] = {"tie_word_embeddings": False} if self.untied else {}
                settings |= {"lora_config": self.lora_config, "weight_transfer_config": None}
                return {"vllm_config": settings, "vllm_env": self.variables}
            case "/version":
                return {"version": self.version}
            case "/tokenize":
                return {"tokens": self.chat.tokenizer.encode(body["prompt"], add_special_tokens=False)}
            case "/get_world_size":
                return {"world_size": 1}
            case "/weight_info":
                return {"weight_version": self.tag}
            case "/update_weight_version":
                self.tag = body["new_version"]
            case "/collective_rpc":
                weights = load_file(Path(body["kwargs"]["weights_path"], "model.safetensors"))
                taken = {name: tensor for name, tensor in weights.items() if self.takes(name)}
                if "lm_head.weight" in taken and not self.has_head:
                    return 500
                self.reload(taken)
            case "/v1/load_lora_adapter":
                if not (merged := self.merged(Path(body["lora_path"]), body.get("is_3d_lora_weight"))):
                    return 400
                self.models[body["lora_name"]] = loading.as_language_model(merged, FP32)
            case "/v1/completions":
                if len(body.get("stop", [])) > self.variables["VLLM_MAX_STOP_STRINGS"]:
                    return 400
                return {"choices": [self.complete(**body)]} if body["model"] in self.models else 404
        return {"success": True}

    def reload(self, weights):
        model = self.models[self.folder].model
        if weights.keys() <= model.state_dict().keys():
            model.load_state_dict(weights, strict=False)
            return
        # Its files name the weights otherwise than its modules do, and vLLM takes the files' names.
        assert weights.keys() - {"lm_head.weight"} == self.stored().keys() - {"lm_head.weight"}
        self.models[self.folder] = loading.as_language_model(self.built_from(weights), FP32)

    def stored(self):
        return load_file(Path(self.folder, "model.safetensors"))

    def built_from(self, weights):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(self.folder, folder, dirs_exist_ok=True)
            save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
            return copy.deepcopy(kit.plain(folder))

    def merged(self, folder, is_3d):
        """Adds an adapter by the names in the model's files, and by vLLM's rules for experts. None if it is refused."""
        settings, weights = json.loads((folder / "adapter_config.json").read_text()), self.stored()
        tensors = load_file(folder / "adapter_model.safetensors")
        for name in (name for name in tensors if ".lora_A." in name):
            a, b, module = (
                tensors[name],
                tensors[name.replace("lora_A", "lora_B")],
                name.split(".", 2)[2].split(".lora_")[0],
            )
            part = "gate_up_proj" if module.endswith("experts.base_layer") else "down_proj"
            key = f"experts.{part}" if ".experts" in module else None
            rank = settings.get("rank_pattern", {}).get(key, settings["r"])
            scale = settings.get("alpha_pattern", {}).get(key, settings["lora_alpha"]) / rank
            if not key:
                weights[f"{module}.weight"] += scale * b @ a
                continue
            if not (is_3d and self.lora_config.get("enable_mixed_moe_lora_format")) or len(a) != 4 * rank:
                return None
            for expert in range(4):
                added = scale * b[:, expert::4] @ a[expert * rank : (expert + 1) * rank]
                own = f"{module.removesuffix('.base_layer')}.{expert}"
                gate, down, up = (
                    ("w1", "w2", "w3") if f"{own}.w1.weight" in weights else ("gate_proj", "down_proj", "up_proj")
                )
                names = [gate, up] if part == "gate_up_proj" else [down]
                for each, rows in zip(names, added.chunk(len(names)), strict=True):
                    weights[f"{own}.{each}.weight"] += rows
        return self.built_from(weights)

    @torch.no_grad()
    def complete(self, model, prompt, max_tokens, **options):
        model = self.models[model]
        if "prompt_logprobs" in options:
            logprobs = model([Tokens.of(prompt[:1], prompt[1:])]).logprobs(Distribution(model.head.width)).tolist()
            rows = [{token: {"logprob": value}} for token, value in zip(prompt[1:], logprobs, strict=True)]
            return {"prompt_logprobs": [None, *rows]}
        assert options["presence_penalty"] == options["frequency_penalty"] == 0  # else the model's own would hold
        settings = {key: options[key] for key in ("temperature", "top_p", "top_k", "stop")}
        settings = Sampling(max_new_tokens=max_tokens, min_new_tokens=options["min_tokens"], **settings)
        sampler = LocalSampler(self.chat, tuple(options["stop_token_ids"]), settings, 1)
        (response,) = sampler.sample(model, [prompt], [np.random.default_rng(options["seed"])])
        reason = "length" if response.ending == "length" else "stop"
        return {"token_ids": response.ids, "logprobs": {"token_logprobs": response.logprobs}, "finish_reason": reason}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        server, path = self.server.stand_in, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with server.lock:
            server.paths.append(path)
            server.keys.add(self.headers["Authorization"])
            count = len(server.paths)
        if not (answer := server.before(path, count)):
            with server.lock:
                answer = server.answer(path, body)
        if answer == "drop":
            self.close_connection = True
            return
        with suppress(ConnectionError):
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(text := json.dumps(answer).encode()))
            self.end_headers()
            self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class RealServer:
    """`vllm serve`, by the executable that RLHF_VLLM names."""

    def __init__(self, folder, untied=True, lora=True):
        self.url, self.process = f"http://127.0.0.1:{(port := kit.free_port())}", None
        flags = f"--host 127.0.0.1 --port {port} --max-model-len 128 --dtype float32{' --enable-lora' * lora}"
        self.command = [os.environ["RLHF_VLLM"], "serve", folder, *flags.split(), *_UNTYING * untied]
        self.variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        self.restart()

    def restart(self):
        self.close()
        self.process = subprocess.Popen(
            self.command, env=os.environ | self.variables, stdout=subprocess.DEVNULL, start_new_session=True
        )
        while self.process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return
            time.sleep(0.5)
        raise RuntimeError(f"{self.command} did not start")

    def close(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
