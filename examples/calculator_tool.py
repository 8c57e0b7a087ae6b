"""The tool of `calculator.py` and `calculator_agent.py`."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> int:
    """Does arithmetic.

    Args:
        expression: Two numbers and an operator.
    """
    if not (found := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)):
        raise ValueError("write it like 12 * 34")
    return OPERATIONS[found[2]](int(found[1]), int(found[3]))
