"""Finds the program in a reply."""

import ast
import re
import textwrap
from contextlib import suppress

_OPENING = re.compile(r"[^`]*(?:`[^`]+`[^`]*)*?(```+)[^`]*|\s*(~~~+).*")  # models also open a block in mid-sentence


def program_in(reply: str) -> str:
    """Returns the last fenced block, or else the entire reply."""
    lines, blocks, fence, depth = reply.replace("\r\n", "\n").split("\n"), list[list[str]](), "", 0
    for line in lines:
        words, indent = line.strip(), len(line) - len(line.lstrip())
        if not fence:
            if found := _OPENING.fullmatch(line):
                fence, depth = found[1] or found[2], indent
                blocks.append([])
        elif words.startswith(fence) and indent < depth + 4:  # one that is indented further is inside a docstring
            fence = ""
        elif words.endswith(fence) and (code := words.rstrip(fence)) and fence not in code:
            blocks[-1].append(line.rstrip().rstrip(fence))
            fence = ""
        else:
            blocks[-1].append(line)
    if fence and len(blocks) == 1 and lines[-len(blocks[0]) - 1].strip() == fence:
        before = lines[: -len(blocks[0]) - 1]
        blocks = [before] if _is_code("\n".join(before)) else blocks  # then the prompt had opened the block
    texts = [text for text in map("\n".join, blocks) if text.strip()]
    return textwrap.dedent(texts[-1] if texts else "\n".join(lines))


def _is_code(text: str) -> bool:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return any(isinstance(node, ast.Call | ast.Assign | ast.FunctionDef) for node in ast.walk(ast.parse(text)))
    return False
