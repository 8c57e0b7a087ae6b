import errno
import hashlib
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import datasets
import kit
import pytest
import templates
from conversations import CHAT

from rlhf.config.schema import Dataset
from rlhf.data import cache, corpus
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError

FOLDER = Path("cache")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch):
    monkeypatch.setenv("RLHF_CACHE", str(FOLDER))
    kit.write_lines(Path("a.jsonl"), kit.CHATS)


def start(path="a.jsonl", chat=CHAT, limit=64, purpose="sft", rows=None, **options):
    """All that a run takes from its data."""
    data = Corpus([Source(Dataset(path=path, **options), rows)], purpose)
    parts = data.split(Encoder(chat, purpose, limit))
    examples = [[(list(e.ids), list(getattr(e, "targets", ()))) for e in part] for part in parts]
    return examples, [part.longest for part in parts], data.tallies, data.fingerprint, data.has_conversations


def uncached(monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setenv("RLHF_CACHE_GB", "0")
        return start(**options)


def entries():
    return sorted(FOLDER.glob("*.entry"))


def keep(name, size=0):
    return cache.cached(lambda: [name], lambda items: items.append(bytes(size)))


def test_a_second_start_reads_and_tokenizes_nothing_and_says_the_same(monkeypatch, caplog):
    text = "Title\nprompt,answer\n" + "".join(f"{prompt.replace(',', '')},café{kit.EOS}\n" for prompt in kit.PROMPTS)
    Path("a.csv").write_bytes((text + ",lost\n").encode("cp1252"))
    options = {"path": "a.csv", "limit": 30, "revision": "v1"}
    expected, said = uncached(monkeypatch, **options), list(caplog.messages)
    (tally,) = expected[2]
    assert tally.dropped and tally.cut and tally.notes and len(said) == 3 and not FOLDER.exists()
    for _ in range(2):
        caplog.clear()
        assert start(**options) == expected and caplog.messages == said
        monkeypatch.setattr(corpus, "as_records", None)
        monkeypatch.setattr(Encoder, "drafts", None)


@pytest.mark.parametrize("path", ["set/a.jsonl", "set", "saved"])
def test_an_edit_counts_though_the_size_and_the_time_are_the_same(monkeypatch, path):
    Path("set").mkdir()
    kit.write_lines(Path("set/a.jsonl"), kit.CHATS)
    datasets.Dataset.from_list(kit.CHATS).save_to_disk("saved")
    before, file = start(path), next(Path("saved").glob("*.arrow")) if path == "saved" else Path("set/a.jsonl")
    status = file.stat()
    file.write_bytes(file.read_bytes().replace(b"good", b"poor"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != start(path) == uncached(monkeypatch, path=path)


def test_a_file_that_is_edited_while_it_is_read_is_not_kept():
    assert cache.cached(lambda: [Path("a.jsonl")], lambda _: Path("a.jsonl").write_text("other")).key is None
    assert not entries()


def test_other_settings_tokenizers_and_templates_get_their_own_tokens(monkeypatch):
    optional = "{{ 'Hi' if greet }}" + templates.SHAPES["plain turns"]
    chats = [
        ChatFormat(kit.make_tokenizer(300), "open_assistant"),
        ChatFormat(kit.make_tokenizer(), "plain"),
        ChatFormat(templates.tokenizer("start token")),
        ChatFormat(templates.tokenizer(optional)),
        ChatFormat(templates.tokenizer(optional), template_options={"greet": True}),
    ]
    seen = []
    for options in [{}, {"limit": 20}, {"purpose": "rl"}, {"system": "s"}, {"size": 3}, *({"chat": c} for c in chats)]:
        found = start(**options)
        assert found == uncached(monkeypatch, **options) and found not in seen
        seen.append(found)


def test_a_change_to_the_toolkit_or_a_library_is_another_key(monkeypatch):
    Path("copy/rlhf/data/templates").mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", "copy/rlhf/data/cache.py")
    monkeypatch.setattr(cache, "_code", cache._code.__wrapped__)
    keys = set()
    for code, version in ["a1", "a1", "b1", "b2"]:
        Path("copy/rlhf/data/templates/chat.py").write_text(code)
        monkeypatch.setattr(cache, "distributions", Mock(return_value=[Mock(version=version)]))
        keys.add(keep("same").key)
    assert len(keys) == 3


@pytest.mark.parametrize(
    ("clock", "kept"),
    [
        ("{{ strftime_now('%d %b') if strftime_now is defined }}", 3),
        ("{% set form = '%d %b' %}{{ strftime_now(form) }}", 1),
    ],
)
def test_a_printed_date_is_never_stale(monkeypatch, clock, kept):
    chat = ChatFormat(templates.tokenizer(clock + templates.SHAPES["plain turns"]))
    for day, hour in [(1, 9), (1, 17), (2, 9)]:
        for module in ("rlhf.data.templates.template", "transformers.utils.chat_template_utils"):
            monkeypatch.setattr(f"{module}.datetime", Mock(now=Mock(return_value=datetime(2030, 5, day, hour))))
        ids, _ = start(chat=chat, limit=999)[0][0][0]
        assert chat.decode(ids).startswith(f"0{day} May")
    assert len(entries()) == kept


def test_rows_from_memory_are_not_kept():
    assert start(rows=kit.CHATS)[0] != start(rows=kit.CHATS[:9])[0] and not entries()


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: b"", lambda data: b"?" + data[1:]])
def test_a_damaged_entry_is_made_again(damage, caplog):
    expected = start()
    for path in entries():
        path.write_bytes(damage(path.read_bytes()))
    assert start() == start() == expected and caplog.text.count("is damaged") == len(entries()) == 2


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("flaw", ["none", "writable", "another's", "link"])
def test_only_an_entry_that_nobody_else_can_have_written_is_unpickled(flaw, monkeypatch):
    key, data = keep("a").key, pickle.dumps(([0], Touch(), [])) + bytes(8)
    entries()[0].unlink()
    path = FOLDER / f"{key}-{hashlib.sha256(data).hexdigest()[:32]}.entry"
    if flaw == "link":
        path.symlink_to(Path("download").absolute())
    path.write_bytes(data)
    path.chmod(0o666 if flaw == "writable" else 0o600)
    if flaw == "another's":
        monkeypatch.setattr(os, "getuid", Mock(return_value=os.getuid() + 1))
        monkeypatch.setattr(cache, "_key", lambda _: key)
    keep("a")
    assert Path("ran").exists() == (flaw == "none")


@pytest.mark.parametrize("fault", ["no folder", "full disk"])
def test_a_cache_that_cannot_be_written_is_said_once_and_the_run_goes_on(fault, monkeypatch, caplog):
    if fault == "no folder":
        FOLDER.touch()
    else:
        monkeypatch.setattr(shutil, "copyfileobj", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    assert start() == uncached(monkeypatch) and caplog.text.count("RLHF_CACHE at another") == 1 and not entries()


def test_starts_at_the_same_time_do_the_work_once():
    together, builds = threading.Barrier(3), []

    def build(items):
        builds.append(items.append("token"))
        threading.Event().wait(0.05)

    def run(_):
        together.wait()
        return list(cache.cached(lambda: ["same"], build).items)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [["token"]] * 3 and len(builds) == 1


def test_what_was_used_longest_ago_goes_and_nothing_else_does(monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_GB", "0.0000025")
    keys = {name: keep(name, 1000).key for name in "ab"}
    (FOLDER / "notes.entry").write_bytes(bytes(9000))
    for path in entries():
        os.utime(path, (1, 1 + path.name.startswith(keys["b"])))
    keep("a")
    keys["c"] = keep("c", 1000).key
    assert {path.stem[:32] for path in entries()} == {keys["a"], keys["c"], "notes"}
    held = [keep(name, 5000) for name in "de"]  # a run that needs more than the limit keeps its own
    assert {path.stem[:32] for path in entries()} == {*(entry.key for entry in held), "notes"}
    monkeypatch.setenv("RLHF_CACHE_GB", "5 GB")
    with pytest.raises(InputError, match="Give a number of gigabytes"):
        keep("a")
