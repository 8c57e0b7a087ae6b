"""`rlhf rl`, for `accelerate launch -m model_training.trainer_rl`."""

from rlhf.__main__ import main

if __name__ == "__main__":
    main("rl")
