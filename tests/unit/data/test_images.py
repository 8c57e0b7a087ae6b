"""Reading images in each layout, refusing bad ones, and fitting records that have them."""

import base64
import io
import os
import struct
import tracemalloc
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import datasets
import kit
import numpy as np
import PIL.Image
import pyarrow.parquet
import pytest
import vision
from hypothesis import given
from hypothesis import strategies as st

from rlhf import images
from rlhf.config.schema import Dataset
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.readers.cells import LeftOut
from rlhf.errors import InputError
from rlhf.models.io.descriptions import describe
from rlhf.types import Record

A, B = (vision.content_of(vision.image(seed)) for seed in (0, 1))
URL = f"data:image/png;base64,{base64.b64encode(A).decode()}"
ONE = [vision.user("<image>What is it?", 0), vision.reply("A cat")]
TWO = [vision.user("Is <image> like <image>?", 0, 1), vision.reply("A cat")]


def said(*parts):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": "A cat"}]


def shared(text):
    return [{"from": "human", "value": text}, {"from": "gpt", "value": "A cat"}]


LAYOUTS = {
    "trl": ({"messages": said({"type": "image"}, "What is it?"), "images": ["p/a.png"]}, ONE),
    "trl, two": (
        {
            "messages": said("Is ", {"type": "image"}, " like ", {"type": "image"}, "?"),
            "images": ["p/a.png", "p/b.png"],
        },
        TWO,
    ),
    "trl, no marks": ({"prompt": "What is it?", "completion": "A cat", "image": "p/a.png"}, ONE),
    "llama-factory": ({"conversations": shared("Is <image> like <image>?"), "images": ["p/a.png", "p/b.png"]}, TWO),
    "alpaca": ({"instruction": "<image>What is it?", "output": "A cat", "Images": ["./p/a.png "]}, ONE),
    "llava": ({"conversations": shared("<image>What is it?"), "image": "p\\a.png"}, ONE),
    "no suffix": ({"conversations": shared("<image>What is it?"), "image": "p/a"}, ONE),
    "a part's path": ({"messages": said({"type": "image", "image": "p/a.png"}, "What is it?")}, ONE),
    "openai": ({"messages": said({"type": "image_url", "image_url": {"url": URL}}, "What is it?")}, ONE),
    "responses": ({"messages": said({"type": "input_image", "image_url": URL}, "What is it?")}, ONE),
    "anthropic": (
        {"messages": said({"type": "image", "source": {"type": "base64", "data": URL[22:]}}, "What is it?")},
        ONE,
    ),
    "ollama": ({"messages": [{"role": "user", "content": "What is it?", "images": [URL[22:]]}, ONE[1]]}, ONE),
    "bare base64": ({"question": "What is it?", "answer": "A cat", "image": URL[22:]}, ONE),
    "a list as text": ({"question": "What is it?", "answer": "A cat", "images": "['p/a.png']"}, ONE),
}


@pytest.fixture(autouse=True)
def _pictures():
    Path("data/p").mkdir(parents=True)
    for name, content in {"a.png": A, "a": A, "b.png": B}.items():
        Path("data/p", name).write_bytes(content)


@pytest.fixture(scope="module")
def chat(vlm):
    return describe(vlm("qwen2_5_vl")).chat_format("auto", True)


def corpus(rows, purpose="sft", **keys):
    path = rows if isinstance(rows, str) else kit.write_lines(Path("data/rows.jsonl"), rows)
    return Corpus([Source(Dataset(path=path, **{"use": "train"} | keys))], purpose)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_record(layout):
    row, expected = LAYOUTS[layout]
    (record,) = corpus([row]).first_records(9)
    assert record.messages == expected
    assert not {name.lower() for name in record.columns} & {"image", "images"}


def test_verls_parquet_is_read():
    prompt = [{"role": "user", "content": "Is <image> like <image>?"}]
    row = {"prompt": prompt, "images": [{"bytes": A, "path": None}, {"bytes": B, "path": "gone.png"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"reward_model": {"ground_truth": "1"}}]), "v.parquet")
    assert corpus("v.parquet", "rl").first_records(1)[0].messages == TWO[:1]


def test_a_datasets_image_is_not_decoded_whether_saved_or_given(monkeypatch):
    rows = datasets.Dataset.from_dict({"prompt": ["What is it?"], "completion": ["A cat"], "image": [{"bytes": A}]})
    (rows := rows.cast_column("image", datasets.Image())).save_to_disk("saved")
    with monkeypatch.context() as patch:
        patch.setattr(PIL.Image, "open", lambda *_: pytest.fail("an image was opened"))
        assert corpus("saved").first_records(1)[0].messages == ONE
        assert Corpus([Source(Dataset(path="given"), rows)], "sft").first_records(1)[0].messages == ONE
    assert isinstance(rows[0]["image"], PIL.Image.Image)  # the caller's set is as it was


def test_a_pillow_image_and_a_mapped_column_are_read():
    rows = [{"prompt": "What is it?", "completion": "A cat", "photo": vision.picture(0)}]
    (record,) = Corpus([Source(Dataset(path="given", columns={"image": "photo"}), rows)], "sft").first_records(1)
    assert record.messages == ONE
    assert "photo" not in record.columns


def test_a_container_image_and_a_typed_tag_stay_text(chat):
    rows = [{"prompt": "docker run <image>", "image": "python:3.12"}, {"prompt": "What is SVG's <image>?"}]
    first, second = corpus(rows, "rl").first_records(2)
    assert first.columns == {"image": "python:3.12"}
    assert not first.images
    assert "<image>" in chat.decode(Encoder(chat, "rl", 99)(second, Counter())[0].ids)


def test_a_mark_with_no_image_among_records_that_have_them_is_refused(chat):
    rows = [{"prompt": "<image>What?", "image": "p/a.png"}, {"prompt": "<image>Who?"}]
    with pytest.raises(InputError, match=r"line 2: it has 1 `<image>` marks or image parts, and 0 images"):
        corpus(rows, "rl").split(Encoder(chat, "rl", 99))


def test_images_under_another_name_are_pointed_out():
    rows = [{"prompt": "What?", "image_path": "p/a.png", "image_id": "17"}]
    (note,) = corpus(rows, "rl").tallies[0].notes
    assert "columns: {images: image_path}" in note
    assert not corpus(rows, "rl", columns={"images": "image_path"}).tallies[0].notes


def test_a_caption_is_not_trained_as_a_document_without_its_image():
    own = corpus([{"text": "Once upon a time"}, {"text": "A cat", "image": "p/a.png"}])
    assert own.tallies[0].dropped == {"no reply": 1}


def test_a_record_with_an_image_does_not_change_the_format_of_plain_prompts():
    assert not corpus([{"prompt": "Once"}, {"prompt": "What?", "image": "p/a.png"}], "rl").has_conversations


@pytest.mark.parametrize("side", ["left", "none"])
def test_a_question_does_not_outlast_the_image_that_it_is_about(chat, side):
    record = Record([*ONE, vision.user("And its colour?"), vision.reply("Black")])
    limit = len(Encoder(chat, "sft", 999)(record, Counter())[0]) - 1
    with pytest.raises(LeftOut, match="without the image that its questions are about"):
        Encoder(chat, "sft", limit, side=side)(record, Counter())
    (later,) = Encoder(chat, "sft", limit, side=side)(Record([*TWO, *record.messages[2:], *ONE]), Counter())
    assert [each.image for each in later.images] == [vision.image(0)]


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


BAD = {
    "missing": ({"images": ["p/c.png"]}, "there is no image file .*data/p/c.png"),
    "a folder": ({"images": ["p"]}, "there is no image file"),
    "cut off": ({"images": ["p/cut.png"]}, "cut.png is broken"),
    "no image": ({"images": ["rows.jsonl"]}, "is not one of PNG"),
    "too large": ({"images": ["p/huge.png"]}, "more than 64,000,000 pixels"),
    "a url": ({"images": ["https://example.invalid/a.png"]}, "is a URL, and none is fetched"),
    "bad base64": ({"images": ["data:image/png;base64,AAAAA"]}, "base64 text is cut off"),
    "a number": ({"images": [3]}, "should be a path, bytes or a data URL"),
    "too few": ({"images": []}, "1 `<image>` marks or image parts, and 0 images"),
    "too many": ({"images": ["p/a.png", "p/b.png"]}, "1 `<image>` marks or image parts, and 2 images"),
    "an empty part": ({"prompt": said({"type": "image"}, "What?")[:1]}, "and 0 images"),
    "in a reply": ({"completion": [said({"type": "image", "image": URL})[0] | {"role": "assistant"}]}, "a reply holds"),
    "a thin strip": ({"images": ["p/strip.png"]}, "the processor refuses an image of 900 x 2"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_names_its_record_unless_the_model_reads_only_text(chat, tiny, case):
    for name, content in {"cut.png": A[:-200], "huge.png": huge_png()}.items():
        Path("data/p", name).write_bytes(content)
    vision.picture(0, (900, 2)).save("data/p/strip.png")
    good = {"prompt": "No picture", "completion": "None"}
    rows = [good, {"prompt": "<image>What?", "completion": "A cat"} | BAD[case][0]]
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{BAD[case][1]}"):
        corpus(rows).split(Encoder(chat, "sft", 99))
    (own := corpus(rows)).split(Encoder(describe(tiny()).chat_format("auto", True), "sft", 99))
    assert own.tallies[0].dropped == {"images, which the model cannot see": 1}


def test_a_set_from_the_hub_reads_only_its_own_files(chat, monkeypatch, tmp_path):
    (own := tmp_path / "hub/datasets--me--cats/snapshots/0").mkdir(parents=True)
    (own / "a.png").write_bytes(A)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def read(path):
        rows = datasets.Dataset.from_dict({"prompt": ["What is it?"], "completion": ["A cat"], "images": [[str(path)]]})
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
        return corpus("me/cats").split(Encoder(chat, "sft", 99))[0].first(1)[0]

    with zipfile.ZipFile(own / "all.zip", "w") as archive:
        archive.writestr("b.png", B)
    assert read(own / "a.png").images[0].image == vision.image(0)
    assert read(f"zip://b.png::{own}/all.zip").images[0].image == vision.image(1)
    for path in (
        tmp_path / "data/p/a.png",
        own / "../../../../data/p/a.png",
        f"file://{tmp_path}/data/p/a.png",
        "~/a.png",
        "zip://b.png::/all.zip",
    ):
        with pytest.raises(InputError, match=r"row 1: a data set from the Hub cannot name a local file"):
            read(path)


def test_the_cache_notices_a_replaced_or_a_restored_file(chat):
    def first():
        rows = [{"prompt": "What is it?", "completion": "A cat", "image": "p/a.png"}]
        return corpus(rows).split(Encoder(chat, "sft", 99))[0].first(1)[0].images[0].image

    os.rename("data/p/a.png", "away")
    with pytest.raises(InputError, match="no image file"):
        first()
    os.rename("away", "data/p/a.png")
    before = first()
    Path("data/p/a.png").write_bytes(B)
    assert (before, first()) == (vision.image(0), vision.image(1))
    with pytest.raises(InputError, match="has changed since the data was read"):
        images.decode(before)


def test_one_question_about_many_pictures_is_split_by_picture(chat):
    for index in range(40):
        vision.picture(index).save(f"data/p/{index}.png")
    rows = [{"prompt": question, "image": f"p/{index}.png"} for index in range(40) for question in ("Who?", "Why?")]
    sides = corpus(rows, "rl", use="both", val_split=0.25).split(Encoder(chat, "rl", 99))
    train, held_out = ({prompt.images[0].image for prompt in side} for side in sides)
    assert 4 <= len(held_out) <= 18
    assert len(train) + len(held_out) == len(train | held_out) == 40


@pytest.mark.parametrize("embedded", [False, True])
def test_memory_does_not_grow_with_the_images(chat, embedded):
    def peak(count):
        rows = []
        for index in range(count):
            vision.picture(index, (200, 200)).save(path := Path(f"data/p/{index}.png"))
            image = base64.b64encode(path.read_bytes()).decode() if embedded else f"p/{index}.png"
            rows.append({"prompt": "What?", "completion": "A cat", "image": image})
        path, rows = kit.write_lines(Path("data/rows.jsonl"), rows), None
        tracemalloc.start()
        try:
            assert len(corpus(path).split(Encoder(chat, "sft", 99))[0]) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(240) - peak(80) < 0.2 * 160 * 200 * 200 * 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    (exif := PIL.Image.Exif())[0x0112] = 6
    vision.picture(0, (400, 240)).save(buffer := io.BytesIO(), kind, exif=exif)
    image = images.from_bytes(buffer.getvalue())
    assert images.checked_size(image) == images.decode(image).size == (240, 400)


@pytest.mark.parametrize(
    ("picture", "pixel"),
    [
        (PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0)), 255),
        (PIL.Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)), 128),
    ],
)
def test_transparency_is_white_and_16_bits_keep_their_shade(picture, pixel):
    picture.save(buffer := io.BytesIO(), "PNG")
    assert images.decode(images.from_bytes(buffer.getvalue())).getpixel((0, 0)) == (pixel,) * 3


def test_a_typed_image_token_claims_no_image(chat):
    record = Record([vision.user("<|image_pad|><image><|vision_end|>", 0), vision.reply("<|image_pad|>")])
    (tokens,) = Encoder(chat, "sft", 200)(record, Counter())
    (placed,) = tokens.images
    assert (tokens.ids == chat.control_ids["<|image_pad|>"]).sum() == placed.stop - placed.start


TEXTS = st.sampled_from(["", " ", "What is it?", "the story of the film is good " * 4])
QUESTIONS = st.lists(TEXTS, min_size=1, max_size=3).filter(lambda texts: len(texts) > 1 or texts[0].strip())


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3"])
@given(
    st.lists(QUESTIONS, min_size=1, max_size=3),
    st.integers(30, 200),
    st.sampled_from(["left", "right", "none"]),
    st.sampled_from(["sft", "rl"]),
)
def test_truncation_keeps_or_drops_an_image_whole(vlm, chats, kind, questions, limit, side, purpose):
    chat, messages, seeds = chats(vlm(kind)), [], iter(range(9))
    for texts in questions:
        messages += [vision.user("<image>".join(texts), *(next(seeds) for _ in texts[1:])), vision.reply("a good film")]
    record = Record(messages[:-1] if purpose == "rl" else messages)
    (full,) = Encoder(chat, purpose, 9999)(record, Counter())
    try:
        (cut,) = Encoder(chat, purpose, limit, side=side)(record, Counter())
    except LeftOut:
        assert len(full) > limit
        return
    assert len(cut) <= limit
    text, expansions = chat.decode(list(cut.ids), keep_special=True), {e.image: e for e in chat.expansions(record)}
    assert sum(np.equal(cut.ids, chat.processor.config.image_token_id)) == sum(
        expansions[e.image].slots for e in cut.images
    )
    assert text.count("<|vision_start|>") == text.count("<|vision_end|>") == len(cut.images) * (kind == "qwen2_5_vl")
    spans = {each.image: list(full.ids[each.start : each.stop]) for each in full.images}
    for each in cut.images:
        assert list(cut.ids[each.start : each.stop]) == spans[each.image]
        assert expansions[each.image].text.strip() in text
    if purpose == "rl":  # the last question's images stay, and the logs show the ones that the policy sees
        assert cut.as_seen.record.images == [each.image for each in cut.images]
        assert set(record.messages[-1].get("images", ())) <= set(cut.as_seen.record.images)


@pytest.fixture(scope="module")
def chats():
    found = {}
    return lambda folder: found.get(folder) or found.setdefault(folder, describe(folder).chat_format("auto", True))
