"""`rlhf sft`, for `accelerate launch -m model_training.trainer_sft`."""

from model_training.cli import run_trainer

if __name__ == "__main__":
    run_trainer("sft")
