"""The timer process for `deadline`. It runs outside the process that may be stuck, and exits when that one does."""

import os
import sys
import time


def watch(parent: int, signal_number: int, signal_after: float, print_after: float) -> None:
    start, message = time.monotonic(), sys.stdin.buffer.read()

    def parent_lives_for(seconds: float) -> bool:
        while os.getppid() == parent and (left := start + seconds - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
        return os.getppid() == parent

    if signal_number and parent_lives_for(signal_after):
        os.kill(parent, signal_number)
    if parent_lives_for(print_after):
        os.write(2, message)


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]))
