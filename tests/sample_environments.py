"""Tools and environments for the tests."""

import asyncio
import time


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Other.
    """
    return a + b


async def echo(text: str, seconds: float = 0) -> str:
    """Echoes.

    Args:
        text: What.
        seconds: When.
    """
    await asyncio.sleep(seconds)
    return text


def fail(seconds: float) -> str:
    """Fails.

    Args:
        seconds: When.
    """
    time.sleep(seconds)
    raise KeyError("boom")


class Uneven:
    """Its number of turns and the length of each observation follow from the text."""

    def reset(self, echo):
        self.turns_left = 1 + len(echo) % 4
        return "Go."

    def step(self, reply):
        self.turns_left -= 1
        return "Again" + " a" * (len(reply) % 5), reply.count("e") - 0.1 * len(reply), not self.turns_left


class Counter:
    """In TRL's form."""

    def reset(self, **row):
        self.count, self.row = 0, row
        return " Count."

    def increment(self, step: int) -> int:
        """Counts.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    async def get_reward(self):
        return float(self.count)
