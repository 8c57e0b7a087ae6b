"""Times `passes_tests` on short programs that all differ. Usage: python benchmarks/sandbox.py"""

import statistics
import time

from reward_models.rules import passes_tests

PROGRAMS = [f"def scale(x):\n    return x * {factor}" for factor in range(256)]


def programs_a_second():
    start = time.perf_counter()
    scores = passes_tests(PROGRAMS, ["assert scale(3) % 2 == 0"] * len(PROGRAMS))
    assert scores == [1, 0] * (len(PROGRAMS) // 2)
    return len(PROGRAMS) / (time.perf_counter() - start)


if __name__ == "__main__":
    print(f"{statistics.median(programs_a_second() for _ in range(5)):.0f} programs a second")
