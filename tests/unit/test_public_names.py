"""What the manual promises to keep."""

import json
import pkgutil
import re

import kit

from model_training.cli import _parser
from rlhf.config.catalog import Catalog
from rlhf.config.validation import all_keys


def test_every_public_name_imports():
    table = (kit.ROOT / "docs/python.md").read_text().partition("## Public names")[2]
    rows = [re.split(r"(?<=`) \| ", line) for line in table.splitlines() if line.startswith("| `")]
    assert len(rows) > 8
    for modules, names in ([re.findall(r"`([\w.]+)`", cell) for cell in row] for row in rows):
        assert all(map(pkgutil.resolve_name, modules))
        for module, name in zip(modules * len(names), names, strict=False):
            assert pkgutil.resolve_name(f"{module}.{name}")


def test_every_flag_key_and_preset_of_the_first_release_is_still_there():
    then = json.loads((kit.ROOT / "tests/fixtures/format_1/interface.json").read_text())
    commands = next(action for action in _parser()._actions if action.choices).choices
    for command, flags in then["flags"].items():
        assert set(flags) <= {flag for action in commands[command]._actions for flag in action.option_strings}
    assert set(then["keys"]) <= {".".join(map(str, key)) for key in all_keys()}
    assert set(then["presets"]) <= set(Catalog().presets)
