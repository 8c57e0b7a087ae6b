"""A decoding step's attention over a paged cache, in Triton.

PyTorch's flash kernel supports only 16-bit pages of 256 tokens. Most prompts fill no such page, so would share none.
One program reads all of a row's keys in order, so the result does not depend on the other rows.
"""

import triton
import triton.language as tl

OPTIONS = {"num_warps": 4, "num_stages": 2, "enable_fp_fusion": True}
_TILE_BYTES = 1 << 14


def constants(query_heads: int, heads: int, size: int, number_bytes: int, page: int) -> dict[str, int]:
    group = query_heads // heads
    rows, columns = (max(16, triton.next_power_of_2(count)) for count in (group, size))  # `dot` needs at least 16
    block = min(128, max(16, _TILE_BYTES // (columns * number_bytes)))
    return {
        "HEADS": heads,
        "GROUP": group,
        "SIZE": size,
        "PAGE": page,
        "ROWS": rows,
        "COLUMNS": columns,
        "BLOCK": block,
    }


@triton.jit(do_not_specialize=["width", "window"])
def attend(  # type: ignore[no-untyped-def]
    query,
    key,
    value,
    keys,
    values,
    table,
    positions,
    output,
    scale,
    width,
    window,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Handles one row and one KV head. The `GROUP` query heads that share it are the rows of the matmuls."""
    row, head = tl.program_id(0), tl.program_id(1)
    position, pages = tl.load(positions + row).to(tl.int32), table + row * width
    members, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    in_head = columns < SIZE
    in_group = (members < GROUP)[:, None] & in_head[None, :]
    of_queries = ((row * HEADS + head) * GROUP + members[:, None]) * SIZE + columns[None, :]
    queries = tl.load(query + of_queries, mask=in_group, other=0.0)

    of_token = (row * HEADS + head) * SIZE + columns
    new_key = tl.load(key + of_token, mask=in_head, other=0.0)
    new_value = tl.load(value + of_token, mask=in_head, other=0.0)
    place = tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE
    tl.store(keys + (place * HEADS + head) * SIZE + columns, new_key, mask=in_head)
    tl.store(values + (place * HEADS + head) * SIZE + columns, new_value, mask=in_head)

    # The online softmax starts from the new token, so that it need not be read back from the cache.
    peak = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    total = tl.full([ROWS], 1.0, tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32) + new_value.to(tl.float32)[None, :]
    for start in range(tl.maximum(position + 1 - window, 0), position, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        exists = tokens < position
        places = tl.load(pages + tokens // PAGE, mask=exists, other=0).to(tl.int64) * PAGE + tokens % PAGE
        of_block, in_block = (
            (places[:, None] * HEADS + head) * SIZE + columns[None, :],
            exists[:, None] & in_head[None, :],
        )
        block = tl.load(keys + of_block, mask=in_block, other=0.0)
        scores = tl.dot(queries, tl.trans(block), input_precision="ieee") * scale
        scores = tl.where(exists[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        block = tl.load(values + of_block, mask=in_block, other=0.0)
        mixed = mixed * rescale[:, None] + tl.dot(weights.to(block.dtype), block, input_precision="ieee")
        peak, total = higher, total * rescale + tl.sum(weights, 1)
    tl.store(output + of_queries, (mixed / total[:, None]).to(queries.dtype), mask=in_group)
