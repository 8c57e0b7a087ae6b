from pathlib import Path

import pytest

from rlhf.plugins import import_named

POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def size(text):
    return len(text)

def sizes(outputs):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(size, outputs))
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("is_package", [True, False])
def test_a_file_may_import_its_neighbours_though_another_folder_has_that_name(is_package):
    for folder in ("a", "b"):
        write(f"{folder}/grading/text.py", f"PLACE = {folder!r}")
        write(f"{folder}/grading/rewards.py", "from .text import PLACE")
        if is_package:
            write(f"{folder}/grading/__init__.py", "")
    assert [import_named(f"{folder}/grading/rewards.py:PLACE", "reward") for folder in "ab"] == ["a", "b"]


def test_a_spawned_process_can_import_the_file():
    write("pooled-sizes.py", POOLED)
    assert import_named("pooled-sizes.py:sizes", "reward")(["ab", "c"]) == [2, 1]


def test_a_file_does_not_replace_a_library_of_its_name_and_an_edit_is_read():
    import json

    for value in (1, 2):
        write("json.py", f"VALUE = {value}")
        write("edited_reward.py", f"VALUE = {value}")
        assert import_named("json.py:VALUE", "reward") == import_named("edited_reward.py:VALUE", "reward") == value
    assert __import__("json") is json


def test_a_file_in_a_package_needs_nothing_that_the_package_imports():
    write("heavy/__init__.py", "import not_installed")
    for name in ("scoring.py", "scoring.v2.py"):
        write(f"heavy/{name}", f"NAME = {name!r}")
        assert import_named(f"heavy/{name}:NAME", "reward") == name
