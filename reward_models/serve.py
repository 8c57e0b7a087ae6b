"""Serves a reward model, or a reference model, on NVIDIA Triton: `python -m reward_models.serve MODEL`.

It needs `nvidia-pytriton`, in an environment of its own. docs/triton.md has the steps.
"""

import argparse
import os
import sys
import sysconfig
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from reward_models.classifier import ClassifierScorer
from rlhf.backends import backend_for
from rlhf.config.rewards.model import ModelReward
from rlhf.config.schema import Memory
from rlhf.errors import InputError
from rlhf.models.io.descriptions import describe
from rlhf.models.io.loading import load_language_model
from rlhf.types import Ints
from rlhf.world import World

Infer = Callable[[Ints, Ints], dict[str, NDArray[np.floating]]]


def reward_server(spec: ModelReward, device: torch.device) -> Infer:
    scorer = ClassifierScorer(spec)
    scorer.load(device, Memory())

    def infer(input_ids: Ints, attention_mask: Ints) -> dict[str, NDArray[np.floating]]:
        sequences = [ids[mask > 0] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        return {"rewards": np.array(scorer.score_tokens(sequences), np.float32)[:, None]}

    return infer


def reference_server(name: str, device: torch.device, revision: str | None = None) -> Infer:
    dtype = "auto" if backend_for(device).prefers_half else torch.float32
    model = load_language_model(describe(name, revision=revision), dtype).to(device)

    def infer(input_ids: Ints, attention_mask: Ints) -> dict[str, NDArray[np.floating]]:
        ids, mask = (torch.tensor(array, device=device).long() for array in (input_ids, attention_mask))
        with torch.no_grad():
            logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        # Shift the logits towards 0, where fp16 is most precise. The softmax does not change.
        return {"logits": (logits - logits.amax(-1, keepdim=True)).half().cpu().numpy()}

    return infer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--revision", help="a branch, tag or commit of a Hub model")
    parser.add_argument("--reference", action="store_true", help="serve a language model's logits")
    parser.add_argument("--label", help="as the reward option of that name")
    parser.add_argument("--name", default="model", help="the model's name on the server (default: %(default)s)")
    parser.add_argument(
        "--host", default="127.0.0.1", help="there is no login, so use a trusted network (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, default=8002)
    parser.add_argument("--max-batch-size", type=int, default=16)
    options = parser.parse_args()
    # Triton's Python backend is linked against libpython.
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")])
    )
    from pytriton.decorators import batch
    from pytriton.model_config import ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    device = World.join().device
    try:
        if options.reference:
            infer = reference_server(options.model, device, options.revision)
            output = Tensor(name="logits", dtype=np.float16, shape=(-1, -1))
        else:
            spec = ModelReward(model=options.model, revision=options.revision, label=options.label)
            infer = reward_server(spec, device)
            output = Tensor(name="rewards", dtype=np.float32, shape=(1,))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    network = TritonConfig(grpc_address=options.host, grpc_port=options.port, allow_http=False, allow_metrics=False)
    with Triton(config=network) as triton:
        triton.bind(
            model_name=options.name,
            infer_func=batch(infer),
            inputs=[Tensor(name=name, dtype=np.int32, shape=(-1,)) for name in ("input_ids", "attention_mask")],
            outputs=[output],
            config=ModelConfig(max_batch_size=options.max_batch_size),
        )
        triton.serve()


if __name__ == "__main__":
    main()
