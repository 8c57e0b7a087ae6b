import csv
import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path

import datasets
import kit
import pyarrow
import pyarrow.parquet
import pytest

from rlhf.config.schema import Dataset
from rlhf.data import json_rows
from rlhf.data.corpus import Corpus, Source
from rlhf.data.records import Tally, read_records
from rlhf.errors import InputError

TEXTS = ["007", "NA", "null", 'a "quoted", café; two\nlines', " padded ", "1.50"]


def read(source, purpose="rl", **options):
    tally, is_path = Tally("test"), isinstance(source, str | Path)
    spec = Dataset(path=str(source) if is_path else "rows", **options)
    return list(read_records(spec, purpose, tally, None if is_path else source)), tally


def table(delimiter, header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *zip(TEXTS, reversed(TEXTS), strict=True)]
    )
    return text.getvalue()


ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in zip(TEXTS, reversed(TEXTS), strict=True)]
FILES = {
    "a.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "a.csv": table(","),
    "A.CSV": "My prompts;\n\n" + table(";", (" Prompt", "ANSWER ")) + ";\n\n",
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": "Prompt\n" + table(","),
    "a.tsv": table("\t"),
}
SAVINGS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them(name, saving, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    path = Path(name + ".gz" * (saving == "gzip"))
    path.write_bytes(SAVINGS[saving](FILES[name]))
    records, tally = read(path)
    assert [(record.opening, *record.columns.values()) for record in records] == [tuple(row.values()) for row in ROWS]
    assert not tally.dropped


def test_parquet_text_folders_and_saved_data_sets():
    Path("folder").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "folder/train-0.parquet")
    Path("folder/test.txt").write_text("007\r\n\r\nNA\r\n")
    datasets.DatasetDict({"train": datasets.Dataset.from_list(ROWS)}).save_to_disk("saved")
    for source in ("folder", "folder/train-0.parquet", "saved"):
        assert [record.opening for record in read(source)[0]] == TEXTS
    assert [record.opening for record in read("folder", split="test")[0]] == ["007", "NA"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"ok"\n\n{"prompt": "x",}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.json", b'[\n"ok",\n"also"', "a.json, line 3: expected `,` or `]`"),
        ("a.jsonl", b'{"prompt": "x", "prompt": "y"}', "line 1: the key `prompt` is given twice"),
        ("a.jsonl", b'{"prompt": "x"}\n{"promt": "y"}', "line 2: `prompt` is missing"),
        ("a.jsonl", b'{"prompt": {"a": 1}}', "`prompt` should be text"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "half a character"),
        ("a.jsonl", b'["q", "a"]\n["q", "a"]', "line 1: a bare list is not a record"),
        ("a.csv", b'"prompt" ,"answer"\nq,a', "broken quoting in the header"),
        ("a.jsonl", b'{"body": "x"}', "no known layout has the fields ['body']"),
        ("a.jsonl", b'{"messages": [{"role": "usr", "content": "x"}]}', "unknown role 'usr'. Did you mean `user`?"),
        ("a.jsonl", b'{"prompt": "x", "a": ' + b"[" * 300 + b"]" * 300 + b"}", "deeper than the limit of 200"),
        ("a.jsonl", b'{"a": ' * 100_000, "deeper than the limit of 200"),
        ("a.jsonl", b'"' + b"x" * 17_000_000, "over the limit of 16,000,000"),
        ("a.txt", b"x" * 17_000_000, "over the limit of 16,000,000"),
        ("a.txt", "é\nb\n".encode() + b"\xe9", "line 3: holds bytes that are not valid utf-8"),
        ("a.csv", b"prompt\nfine\none, two\n", "a.csv, line 3: 2 cells under a header of 1"),
        ("a.csv", b'prompt,answer\n"open,1\nnext,2\n', "line 2: broken quoting"),
        ("a.csv", b"prompt,Prompt\na,b\n", "`prompt` appears twice"),
        ("a.csv", b"What is it?,4\n", "no header with a known column"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "damaged or cut short"),
        ("a.parquet", b"nothing", "not a readable Parquet file"),
        ("a.xlsx", b"PK", "unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read(name)


def test_a_prompt_that_looks_like_a_header_is_a_prompt():
    Path("a.csv").write_text("prompt\nHello\nMake a table: Input | Output\n")
    assert len(read("a.csv")[0]) == 2


def test_a_folders_readme_is_not_data(caplog):
    Path("README.txt").write_text("About")
    kit.write_lines(Path("prompts.jsonl"), ["q"])
    assert [record.opening for record in read(Path())[0]] == ["q"] and "not README.txt" in caplog.text


def test_a_file_does_not_have_to_fit_in_memory():
    Path("large.json").write_text(json.dumps([{"prompt": f"{number} " + "word " * 2000} for number in range(3000)]))
    tracemalloc.start()
    corpus = Corpus([Source(Dataset(path="large.json"))], "rl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corpus.tallies[0].records == 3000 and peak < Path("large.json").stat().st_size / 5
