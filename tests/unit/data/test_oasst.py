import pytest
from conversations import read


def oasst(name, role, *replies, **fields):
    return {"message_id": name, "text": name, "role": role, "lang": "en", "replies": list(replies), **fields}


def flattened(node, parent=None):
    own = {key: value for key, value in node.items() if key != "replies"} | {"parent_id": parent}
    return [*(row for reply in node["replies"] for row in flattened(reply, node["message_id"])), own]


@pytest.mark.parametrize("layout", ["trees", "nested", "flat"])
def test_open_assistants_rules(layout):
    second = oasst("second", "assistant", oasst("more", "prompter", oasst("gone", "assistant", deleted=True)), rank=1)
    roots = [
        oasst("q", "prompter", second, oasst("best", "assistant", oasst("open", "prompter"), rank=0)),
        oasst("failed", "prompter", review_result=False),
        oasst("frage", "prompter", lang="de"),
    ]
    rows = {
        "trees": [
            {"message_tree_id": root["message_id"], "tree_state": "ready_for_export", "prompt": root} for root in roots
        ],
        "nested": roots,
        "flat": [row for root in roots for row in flattened(root)],
    }[layout]

    def ends(purpose, **options):
        records, tally = read(rows, purpose, **options)
        assert tally.layout == f"oasst_{layout}"
        return [(record.messages[-1]["content"], *record.replies) for record in records], tally.dropped

    assert ends("rl") == ([("q",), ("more",), ("open",)], {"root failed review": 1, "another language": 1})
    assert ends("rl", lang="de")[0] == [("frage",)]
    assert ends("rm")[0] == [("q", "best", "second")]
    assert ends("sft") == ([("best",)], {"deleted message": 1})


def test_trees_that_repeat_are_read_once_unless_they_are_meant_to(caplog):
    rows = flattened(oasst("q", "prompter", oasst("a", "assistant"))) * 3 + flattened(oasst("other", "prompter"))
    assert sorted(record.opening for record in read(rows, "rl", keep_repeats=True)[0]) == ["other", "q", "q", "q"]
    assert "keep_repeats" not in caplog.text
    assert sorted(record.opening for record in read(rows, "rl")[0]) == ["other", "q"] and "keep_repeats" in caplog.text
