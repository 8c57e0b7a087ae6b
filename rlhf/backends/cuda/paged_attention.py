"""A decoding step's attention over a paged cache, in Triton.

PyTorch's flash kernel supports only 16-bit pages of 256 tokens. Most prompts fill no such page, so would share none.
The kernel reads the cache's address from a tensor, so that a CUDA graph stays valid when the cache grows or is freed.
"""

import triton
import triton.language as tl

OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}
_TILE_BYTES = 1 << 14
_ENOUGH_PROGRAMS, _MOST_SPLITS = 512, 16


def splits(programs: int) -> int:
    """Few rows would leave most of a GPU idle, so each row's tokens are then split over several programs."""
    return min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(_ENOUGH_PROGRAMS, programs)))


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
    addresses,
    table,
    positions,
    output,
    log_totals,
    scale,
    query_stride,
    key_stride,
    value_stride,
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
    """Handles one KV head of one row, for one split of its tokens. The `GROUP` query heads are the matmuls' rows."""
    head, row, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    keys = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(key.dtype.element_ty)), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(key.dtype.element_ty)), 16)
    position, pages = tl.load(positions + row).to(tl.int32), table + row * width
    members, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    in_head = columns < SIZE
    in_group = (members < GROUP)[:, None] & in_head[None, :]
    of_queries = row * query_stride + (head * GROUP + members[:, None]) * SIZE + columns[None, :]
    queries = tl.load(query + of_queries, mask=in_group, other=0.0)

    new_key = tl.load(key + row * key_stride + head * SIZE + columns, mask=in_head, other=0.0)
    new_value = tl.load(value + row * value_stride + head * SIZE + columns, mask=in_head, other=0.0)
    place = tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE
    tl.store(keys + (place * HEADS + head) * SIZE + columns, new_key, mask=in_head & (split == 0))
    tl.store(values + (place * HEADS + head) * SIZE + columns, new_value, mask=in_head & (split == 0))

    # Every split's online softmax starts from its share of the new token, so that none is empty or reads it back.
    peak = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    total = tl.zeros([ROWS], tl.float32) + 1.0 / splits
    mixed = total[:, None] * new_value.to(tl.float32)[None, :]
    for start in range(tl.maximum(position + 1 - window, 0) + split * BLOCK, position, splits * BLOCK):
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
    own = ((row * HEADS + head) * GROUP + members) * splits + split
    of_output = own[:, None] * SIZE + columns[None, :]
    tl.store(output + of_output, (mixed / total[:, None]).to(output.dtype.element_ty), mask=in_group)
    tl.store(log_totals + own, peak + tl.log(total), mask=members < GROUP)


@triton.jit
def combine(  # type: ignore[no-untyped-def]
    parts, log_totals, output, SPLITS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr
):
    """Averages one query head's splits, each by its share of the softmax."""
    head, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + splits)
    weights = tl.exp(logs - tl.max(logs, 0))
    found = tl.load(parts + splits[:, None] * SIZE + columns[None, :], mask=(columns < SIZE)[None, :], other=0.0)
    mixed = tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * SIZE + columns, mixed.to(output.dtype.element_ty), mask=columns < SIZE)
