"""What the first release offered still works."""

import importlib
import inspect
import json
import re

import kit
import numpy as np
import pytest
import torch

from model_training.cli import _parser
from rlhf.aliases import RENAMED_MEMBERS
from rlhf.config.catalog import Catalog
from rlhf.config.validation import all_keys

RELEASE = kit.ROOT / "tests/fixtures/format_1"
NOT_ON_THE_CLASS = re.compile(r"Corpus.fingerprint|Rollout.tokens|Layout.attend")  # two attributes, and a protocol


def test_every_name_is_where_it_was_and_takes_the_same_arguments():
    kit.need_deepspeed()
    for line in (RELEASE / "names.txt").read_text().splitlines():
        module, name, arguments = re.fullmatch(r"(.*):(.*)\((.*)\)", line).groups()
        outer, _, member = name.partition(".")
        found = getattr(importlib.import_module(module), outer)
        if NOT_ON_THE_CLASS.search(line):
            continue
        found = getattr(found, member) if member else found
        if arguments and not isinstance(found, property):
            parameters = inspect.signature(found).parameters.values()
            now = [p.name for p in parameters if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            then = [name if name in now else RENAMED_MEMBERS.get(name) for name in arguments.split(",")]
            assert now[: len(then)] == then or not now, line
            assert all(p.default is not p.empty for p in parameters if p.name in now[len(then) :]), line


def test_every_flag_key_and_preset_is_still_there():
    then = json.loads((RELEASE / "interface.json").read_text())
    commands = next(action for action in _parser()._actions if action.choices).choices
    for command, flags in then["flags"].items():
        assert set(flags) <= {flag for action in commands[command]._actions for flag in action.option_strings}
    assert set(then["keys"]) <= {".".join(map(str, key)) for key in all_keys()}
    assert set(then["presets"]) <= set(Catalog().presets)


def test_old_names_do_what_they_did():
    from rlhf.models.products import add_product
    from rlhf.training.torch_engine import TorchEngine

    from rlhf.data.order import Dice, Seeds
    from rlhf.types import Evaluation

    class Own(TorchEngine):
        def whole(self):
            return "mine"

    assert Dice is Seeds and Own.__new__(Own).unsharded() == "mine"
    assert Evaluation({}, merit=2).merit == Evaluation({}, 2).eval_score == 2
    assert add_product(None, torch.ones(1, 3), torch.ones(3, 1)).item() == 3
    with pytest.raises(ImportError):
        from rlhf.training.engine import Enjine  # noqa: F401


def test_a_decoder_still_shows_its_cache(tmp_path):
    decoder = kit.load(kit.make_model(tmp_path)).decoder(3, 9)
    with torch.no_grad():
        decoder.add([[5, 6, 7]])
    assert (decoder.slots, decoder.max_tokens, decoder.lengths, decoder.device.type) == (3, 9, [2], "cpu")
    assert decoder.cache_for(0, None) is decoder.layers[0]


def test_a_layout_that_knows_no_window_still_runs(tmp_path):
    from rlhf.models.packing import Packed, run_body

    class Own(Packed):
        def attend(self, layer, query, key, value, scale):
            return super().attend(layer, query, key, value, scale)

    model, ids = kit.load(kit.make_model(tmp_path)).model, [np.arange(5, 12)]
    own, usual = (run_body(model, layout.ids, layout) for layout in (Own(ids, model.device), Packed(ids, model.device)))
    assert torch.allclose(own, usual, atol=1e-5)
