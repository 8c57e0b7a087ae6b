"""`rlhf rm`, for `accelerate launch -m model_training.trainer_rm`."""

from rlhf.__main__ import main

if __name__ == "__main__":
    main("rm")
