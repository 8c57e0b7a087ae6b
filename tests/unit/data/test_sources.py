import csv
import datetime
import gzip
import io
import json
import re
from pathlib import Path

import datasets
import kit
import openpyxl
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from conversations import read
from hypothesis import given, strategies

from rlhf.config import load_config
from rlhf.config.schema import Dataset
from rlhf.data.parsing.records import Tally, read_records
from rlhf.data.readers import arrow_rows, json_rows, table_rows
from rlhf.data.readers.sources import find_rows
from rlhf.errors import InputError

TEXTS = ["007", "NA", "null", 'a "quoted", café; two\nlines', " padded ", "1.50"]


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
    "excel.txt": table("\t"),
    "commas.txt": table(","),
    "lines.txt": "\n".join(map(json.dumps, ROWS)),
    "array.txt": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "lists.json": json.dumps({"prompt": TEXTS, "answer": TEXTS[::-1]}),
}
SAVINGS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd in two frames": lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them(name, saving, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    path = Path(name + ".gz" * (saving == "gzip") + ".zst" * saving.startswith("zstd"))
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
        ("a.txt", "é\nb\n".encode() + b"\xe9", "a.txt: holds bytes that are not valid utf-8, in '\ufffd'"),
        ("a.csv", b"prompt\nfine\none, two\n", "a.csv, line 3: 2 cells under a header of 1"),
        ("a.csv", b'prompt,answer\n"open,1\nnext,2\n', "line 2: broken quoting"),
        ("a.csv", b"prompt,Prompt\na,b\n", "`prompt` appears twice"),
        ("a.csv", b"What is it?,4\n", "no header with a known column"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "damaged or cut short"),
        ("a.parquet", b"nothing", "not a readable Parquet file"),
        ("a.xls", b"PK", "unknown kind of file"),
        ("a.xlsx", b"PK", "not a readable Excel workbook"),
        ("a.arrow", b"nothing", "not a readable Arrow file"),
        ("a.txt.zst", zstandard.compress(b"some text")[:-3], "damaged or cut short"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"),
        ("a.json", b'{"data": [\n{"prompt": "x"},\n{"prompt": y}]}', "a.json, line 3: not valid JSON"),
        ("a.json", b'{"data": [{"prompt": "x"}, {"promt": "y"}]}', "a.json, row 2: `prompt` is missing"),
        ("a.json", b'{"prompt": ["x", "y"], "answer": ["z"]}', "differ in length"),
        ("a.json", b'{"train": [{"prompt": "x"}], "test": [{"prompt": "y"}]}', "several lists of records"),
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


def values(path, **options):
    return [row.value for row in find_rows(Dataset(path=str(path), **options), {"prompt", "answer", "messages"}).rows]


@pytest.mark.parametrize("index", [None, list("abcdef")])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_the_json_that_pandas_writes(orient, index):
    pandas.DataFrame(ROWS, index=index).to_json("a.json", orient=orient)
    assert [{name: row[name] for name in ROWS[0]} for row in values("a.json")] == ROWS


def test_a_lone_record_is_not_taken_for_a_table():
    question, answer = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    for row in (
        {"messages": [question, answer]},
        {"prompt": question, "answer": answer},
        {"prompt": "q", "examples": ROWS},
    ):
        assert values(kit.write_lines(Path("a.json"), [row])) == [row]


def test_the_limit_is_on_each_record_of_a_table(monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    for module in ("rows", "json_rows"):
        monkeypatch.setattr(f"rlhf.data.readers.{module}.MAX_RECORD_CHARACTERS", 100)
    assert values(kit.write_lines(Path("a.json"), [{"data": ROWS * 9}])) == ROWS * 9
    with pytest.raises(InputError, match="row 2: the record is over the limit"):
        values(kit.write_lines(Path("a.json"), [{"prompt": ["q", "q" * 60], "answer": ["a", "a" * 60]}]))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Какая сегодня погода в городе?"),
        ("cp1250", "Proszę napisać krótką wiadomość"),
        ("cp1252", "The ticket costs £5"),
        ("cp932", "今日の天気を教えてください"),
        ("gb18030", "请告诉我今天的天气怎么样"),
        ("utf-8", "naïve \x1b[31m"),
    ],
)
def test_an_encoding_is_found_however_late_it_shows(encoding, text, caplog):
    Path("a.txt").write_bytes((("plain " * 999 + "\n") * 50 + text + "\n").encode(encoding))
    assert values("a.txt")[-1] == text
    assert (f"read as {encoding}" in caplog.text and "`encoding`" in caplog.text) == (encoding != "utf-8")


@pytest.mark.parametrize("word", ["plain ", "\x1b[0m ", "déjà "])
def test_the_rest_of_a_file_that_starts_as_utf8_must_be_utf8(word, caplog):
    start = (word * 999 + "\n").encode() * 1000
    Path("a.txt").write_bytes(start + "café au lait\n".encode())
    assert values("a.txt")[-1] == "café au lait" and not caplog.text
    Path("a.txt").write_bytes(start + b"caf\xe9 au lait\n")
    with pytest.raises(InputError, match=r"not valid utf-8, in '.*caf\ufffd au lait.*Save the file as UTF-8"):
        values("a.txt")


def test_a_damaged_byte_does_not_turn_a_utf8_file_into_another_encoding():
    Path("a.txt").write_bytes("é\n".encode() * 9000 + b"caf\xe9 au lait\n")
    with pytest.raises(InputError, match=r"not valid utf-8, in '.*caf\ufffd au lait"):
        values("a.txt")


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Где находится вокзал?"), ("cp932", "駅はどこですか。表")])
def test_an_encoding_is_found_from_a_few_lines_among_english_ones(encoding, text):
    Path("a.txt").write_bytes((("Where is the nearest railway station?\n" * 20 + text + "\n") * 30).encode(encoding))
    assert values("a.txt")[-1] == text


def test_utf16_with_no_byte_order_mark():
    Path("a.txt").write_bytes("\nWhere is Köln?\n".encode("utf-16-le"))
    assert values("a.txt") == ["Where is Köln?"]
    with pytest.raises(InputError, match=r"utf-16.*Save the file as UTF-8"):
        values("a.txt", encoding="utf-16")


def test_a_stated_encoding_is_used_in_silence(caplog):
    Path("a.txt").write_bytes("Köln".encode("mac-roman"))
    Path("a.csv").write_bytes("prompt\nKöln".encode("utf-8-sig"))
    assert values("a.txt", encoding="mac-roman") == ["Köln"]
    assert values("a.csv", encoding="utf-8") == [{"prompt": "Köln"}] and not caplog.text


@pytest.mark.parametrize(
    "lines",
    [["Answer, please", "prompt"], ['{"a": 1} is what?', "b"], ["GIF89a\tis what?"], ["a", "Answer\tthis", "b"]],
)
def test_plain_text_stays_a_record_per_line(lines, caplog):
    Path("a.txt").write_text("\n".join(lines))
    assert values("a.txt") == lines and not caplog.text


@pytest.mark.parametrize("prompts", [['"Open', "between", 'a 12"'], ['"Yes," he said'], ['"Whole"', 'a "part"']])
def test_quotation_marks_in_a_tsv_that_quotes_nothing(prompts, caplog):
    Path("a.tsv").write_text("prompt\tanswer\n" + "".join(f"{prompt}\ta\n" for prompt in prompts))
    assert [row["prompt"] for row in values("a.tsv")] == prompts and "they are text" in caplog.text


CELLS = strategies.text('a ",;\n', max_size=6).filter(str.strip)


@given(strategies.lists(strategies.tuples(CELLS, CELLS), max_size=4), strategies.sampled_from("\t,;"))
def test_what_a_csv_writer_quotes_comes_back(rows, delimiter):
    with Path("a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "answer"), *rows])
    assert [tuple(row.values()) for row in values("a.tsv")] == rows


def test_a_workbook(caplog, monkeypatch):
    book = openpyxl.Workbook()
    for row in [["My prompts"], [], ["prompt", "answer"], *(list(row.values()) for row in ROWS), [], ["short"]]:
        book.active.append(row)
    other = book.create_sheet("Sums")
    for row in [["prompt", "answer"], ["=1+1 is what?", 2], [datetime.date(2024, 1, 2), True]]:
        other.append(row)
    book.create_sheet("About", 0).append(["Exported on Monday"])
    book.save("a.xlsx")
    assert values("a.xlsx") == [*ROWS, {"prompt": "short", "answer": ""}]
    assert "not ['About', 'Sums']" in caplog.text and "Formats" not in caplog.text
    expected = [{"prompt": "=1+1 is what?", "answer": "2"}, {"prompt": "2024-01-02", "answer": "TRUE"}]
    assert values("a.xlsx", subset="Sums") == expected and "cell A2" in caplog.text
    with pytest.raises(InputError, match="Did you mean `Sums`"):
        values("a.xlsx", subset="Sum")
    monkeypatch.setattr(table_rows, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over the limit"):
        values("a.xlsx")


def write_stream(table, path):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", pyarrow.parquet.write_table),
        ("a.arrow", pyarrow.feather.write_feather),
        ("a.arrow", write_stream),
        ("saved", lambda table, path: datasets.Dataset(table).save_to_disk(path)),
    ],
)
def test_arrow_formats_and_their_limit(name, write):
    write(pyarrow.Table.from_pylist(ROWS), name)
    assert values(name) == ROWS
    large = {"messages": [[], [{"content": "x" * 8_000_001}] * 2]}
    write(pyarrow.table(large), f"large_{name}")
    with pytest.raises(InputError, match="row 2: the record is over the limit of 16,000,000"):
        values(f"large_{name}")


def test_a_saved_set_keeps_messages_of_mixed_shapes():
    rows = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": [{"text": "a"}]}]}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk("saved")
    assert values("saved") == rows


def test_a_small_parquet_file_does_not_unpack_all_at_once(monkeypatch):
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 100, ["x" * 4_000_000])
    pyarrow.parquet.write_table(pyarrow.table({"prompt": repeated}), "a.parquet", store_schema=False)
    before = pyarrow.total_allocated_bytes()
    rows = find_rows(Dataset(path="a.parquet"), ()).rows
    assert len(next(rows).value["prompt"]) == 4_000_000 and pyarrow.total_allocated_bytes() - before < 200_000_000
    monkeypatch.setattr(arrow_rows, "_MAX_RECORD_BYTES", 1000)
    with pytest.raises(InputError, match="row group 1: the record is over the limit"):
        values("a.parquet")


def lay_out(names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        kit.write_lines(Path("set", name), [{"prompt": name}])


@pytest.mark.parametrize(
    ("options", "wanted", "passed_over"),
    [
        ({"split": "train"}, "training.jsonl", "test.jsonl validation.jsonl more.jsonl"),
        ({}, "cars.jsonl trains.jsonl", ""),
        ({}, "contest.jsonl device.jsonl", "TestSet.jsonl myVal2.jsonl dev/a.jsonl held-out.jsonl notes.docx"),
        ({}, "train_test_split/train1.jsonl", "train_test_split/test1.jsonl"),
        ({}, "a.jsonl b.jsonl.zst", "a.jsonl.zst a.xlsx"),
        ({"split": "train+validation"}, "train.jsonl valid.jsonl", "test.jsonl"),
        ({"split": "sft"}, "train_sft.jsonl", "test_sft.jsonl train_prefs.jsonl"),
        ({"split": "test_sft"}, "test_sft.jsonl", "train_sft.jsonl"),
        ({"subset": "de"}, "de/train.jsonl", "de/test.jsonl en/train.jsonl"),
    ],
)
def test_which_files_of_a_folder_are_read(options, wanted, passed_over, caplog):
    lay_out([*wanted.split(), *passed_over.split()])
    assert [row["prompt"] for row in values("set", **options)] == wanted.split()
    assert all(name in caplog.text for name in passed_over.split())


def test_test_data_alone_is_read_only_when_asked_for():
    lay_out(["test.jsonl"])
    datasets.DatasetDict({"test": datasets.Dataset.from_list([{"prompt": "test.jsonl"}])}).save_to_disk("saved")
    for source in ("set", "saved"):
        assert values(source, split="test") == values(source, use="eval") == [{"prompt": "test.jsonl"}]
        for options in ({}, {"split": "test+validation"}):
            with pytest.raises(InputError, match="et `split"):
                values(source, **options)


def test_the_harmless_preset_and_options_without_effect(caplog):
    lay_out(["harmless-base/train.jsonl", "helpful-base/train.jsonl"])
    (spec,) = load_config(["hh_harmless"]).datasets
    assert values("set", data_dir=spec.data_dir) == [{"prompt": "harmless-base/train.jsonl"}] and not caplog.text
    assert values("set/helpful-base/train.jsonl", data_dir=spec.data_dir, revision="v1")
    assert "`data_dir` has no effect" in caplog.text and "`revision` has no effect" in caplog.text
    with pytest.raises(InputError, match="holds no folder `harmles`"):
        values("set", data_dir="harmles")


def test_a_hub_set_by_revision_folder_and_splits(monkeypatch, tmp_path):
    """The library's own loader, with a folder for each revision in place of the Hub."""
    lay_out(f"{at}/{part}/{split}.jsonl" for at in ("v1", "v2") for part in "ab" for split in ("train", "validation"))
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda path, name, revision, **options: load(f"set/{revision}", name, cache_dir=tmp_path / "cache", **options),
    )
    rows = values("someone/pairs", revision="v1", data_dir="b", split="validation + train")
    assert [row["prompt"] for row in rows] == ["v1/b/validation.jsonl", "v1/b/train.jsonl"]


def test_a_table_whose_only_known_column_is_input():
    Path("a.csv").write_text("input,kind\nq1,other\nq2,question\n")
    assert [record.opening for record in read("a.csv")[0]] == ["q1", "q2"]


def test_a_blank_after_a_comma_inside_a_quoted_name_strips_no_cell():
    Path("a.csv").write_text('prompt,completion,"notes, misc"\nq, a,x\n')
    (record,) = read("a.csv", "sft")[0]
    assert record.messages[-1]["content"] == " a"


def test_a_row_that_holds_a_spreadsheets_error_is_left_out():
    book = openpyxl.Workbook()
    for row in (["prompt", "answer", "note"], ["q", "1", "#REF!"], ["#N/A", "2"], ["r", "#DIV/0!"]):
        book.active.append(row)
    book.save("a.xlsx")
    Path("a.csv").write_text("prompt,answer,note\nq,1,#REF!\n#N/A,2,\nr,#DIV/0!,\n")
    for name in ("a.xlsx", "a.csv"):
        records = list(read_records(Dataset(path=name), "rl", tally := Tally(name)))
        assert [record.opening for record in records] == ["q"] and tally.dropped.total() == 2
