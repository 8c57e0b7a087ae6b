"""Parses Open-Assistant's conversations, stored as trees, as nested root messages, or as the Hub's flat table."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rlhf.config.schema import Dataset
from rlhf.data.readers.cells import Fields, as_list, as_role, as_switch, as_text, lower_keys
from rlhf.data.readers.rows import MAX_NESTING, Row
from rlhf.data.store import DiskList
from rlhf.types import Json, Message, Purpose, Record

log = logging.getLogger(__name__)

_READY = "ready_for_export"


@dataclass
class Node:
    id: str
    parent_id: str
    message: Message
    lang: str
    rank: int | None
    defect: str | None  # why every thread through this message is dropped
    tree_defect: str | None  # for a root: why its entire tree is dropped
    replies: list["Node"] = field(default_factory=list)


def detect(fields: Fields) -> str | None:
    if isinstance(fields.get("prompt"), dict) and ("message_tree_id" in fields or "tree_state" in fields):
        return "oasst_trees"
    if {"text", "role"} <= fields.keys():
        return "oasst_nested" if "replies" in fields else "oasst_flat" if "message_id" in fields else None
    return None


def records(
    layout: str, rows: Iterable[tuple[Fields, Row]], spec: Dataset, purpose: Purpose, dropped: Counter[str]
) -> Iterator[Record]:
    roots = (
        _assemble(rows, dropped, spec.keep_repeats)
        if layout == "oasst_flat"
        else (_tree(fields, row) for fields, row in rows)
    )
    for root in roots:
        tree_defect = root.tree_defect or ("another language" if root.lang and root.lang not in spec.lang else None)
        for thread in _threads([root]):
            if not (record := _record(thread, purpose)):
                continue
            follow_up = thread[-1].replies[:1] if purpose == "sft" else []
            defect = tree_defect or next((node.defect for node in thread + follow_up if node.defect), None)
            if not defect and spec.top_k and purpose != "rl" and not _within_top(thread, spec.top_k):
                defect = "ranked below top_k"
            if defect:
                dropped[defect] += 1
            else:
                yield record


def _node(fields: Fields, row: Row, tree_state: Json) -> Node:
    if missing := [name for name in ("text", "role") if name not in fields]:
        raise row.error(f"an Open-Assistant message needs `{missing[0]}`.")
    rank = as_text(fields.get("rank"), "rank", row).strip().removesuffix(".0")
    if rank and not rank.isdecimal():
        raise row.error(f"`rank` should be an integer, not {fields['rank']!r}.")
    defects = [f"{name} message" for name in ("deleted", "synthetic") if as_switch(fields.get(name), name, row)]
    tree_defect = None
    if str(tree_state or _READY).strip().lower() != _READY:
        tree_defect = "tree not ready for export"
    elif not as_switch(fields.get("review_result", True), "review_result", row):
        tree_defect = "root failed review"
    return Node(
        id=as_text(fields.get("message_id"), "message_id", row),
        parent_id=as_text(fields.get("parent_id"), "parent_id", row),
        message=Message(role=as_role(fields["role"], row), content=as_text(fields["text"], "text", row)),
        lang=as_text(fields.get("lang"), "lang", row),
        rank=int(rank) if rank else None,
        defect=defects[0] if defects else None,
        tree_defect=tree_defect,
    )


def _tree(fields: Fields, row: Row) -> Node:
    state = fields.get("tree_state")
    fields = lower_keys(fields["prompt"], row) if "prompt" in fields else fields
    node = _node(fields, row, state)
    node.replies = [_tree(lower_keys(reply, row), row) for reply in as_list(fields.get("replies"), "replies", row)]
    return node


def _assemble(rows: Iterable[tuple[Fields, Row]], dropped: Counter[str], keep_repeats: bool) -> Iterator[Node]:
    """Builds trees from flat rows. Rows come in any order, so they are kept on disk with only their ids in memory."""
    stored: DiskList[tuple[Node, str]] = DiskList()
    children: dict[str, list[int]] = defaultdict(list)
    seen = Counter[str]()
    for fields, row in rows:
        node = _node(fields, row, fields.get("tree_state"))
        if not node.id:
            raise row.error("`message_id` is empty.")
        seen[node.id] += 1
        if seen[node.id] == 1:
            children[node.parent_id].append(stored.append((node, row.where)))
        elif not keep_repeats:
            dropped["repeated message id"] += 1

    def build(index: int, depth: int) -> Node:
        node, where = stored[index]
        if depth > MAX_NESTING:
            raise Row(None, where).error(f"the thread is longer than the limit of {MAX_NESTING} messages.")
        node.replies = [build(child, depth + 1) for child in children.pop(node.id, [])]
        return node

    for tree in (build(index, 1) for index in children.pop("", [])):
        yield from [tree] * (seen[tree.id] if keep_repeats else 1)
    if "repeated message id" in dropped:
        log.warning("Messages whose id repeats are read once. If the trees repeat on purpose, set `keep_repeats`.")
    if children:
        dropped["orphan message"] += sum(map(len, children.values()))


def _threads(thread: list[Node]) -> Iterator[list[Node]]:
    yield thread
    for reply in thread[-1].replies:
        yield from _threads([*thread, reply])


def _record(thread: list[Node], purpose: Purpose) -> Record | None:
    last = thread[-1]
    columns = {"message_id": last.id, "message_tree_id": thread[0].id, "lang": thread[0].lang}
    record = Record([node.message for node in thread], columns=columns)
    from_user = last.message["role"] == "user"
    if purpose == "rl":
        return record if from_user else None
    if purpose == "rm":
        ranked = sorted((reply for reply in last.replies if reply.rank is not None), key=lambda reply: reply.rank or 0)
        record.replies = [reply.message["content"] for reply in ranked]
        return record if from_user and len(ranked) > 1 else None
    # An answer ends a thread if nothing follows it, or if its first follow-up was never answered.
    return record if not from_user and not (last.replies and last.replies[0].replies) else None


def _within_top(thread: list[Node], top_k: int) -> bool:
    return all(
        len(parent.replies) == 1 if node.rank is None else node.rank < top_k
        for parent, node in itertools.pairwise(thread)
        if node.message["role"] == "assistant"
    )
