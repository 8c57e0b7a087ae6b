"""`rlhf sft`, for `accelerate launch -m model_training.trainer_sft`."""

from rlhf.__main__ import main

if __name__ == "__main__":
    main("sft")
