from model_training.cli import run_trainer

run_trainer("rl")
