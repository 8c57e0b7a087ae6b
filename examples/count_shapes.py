"""Teaches SmolVLM to count the red circles among blue squares, in pictures that this draws. See docs/images.md."""

import argparse
import json
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many red circles are there? Answer with a number."
SIDE, CELLS, MOST = 512, 4, 5


def draw(count, chance):
    shapes = [("ellipse", "red")] * count + [("rectangle", "blue")] * chance.randint(0, 3)
    picture, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // CELLS
    for place, (shape, colour) in zip(chance.sample(range(CELLS**2), len(shapes)), shapes, strict=True):
        size = chance.randint(cell // 2, 3 * cell // 4)
        left, top = (cell * at + chance.randint(4, cell - size - 4) for at in divmod(place, CELLS))
        getattr(ImageDraw.Draw(picture), shape)((left, top, left + size, top + size), fill=colour)
    return picture


def write_data(path, size, seed=0, shuffled=False):
    """With `shuffled`, each record gets another record's picture, so that looking cannot help."""
    chance, names = random.Random(seed), [f"{path.stem}/{index}.png" for index in range(size)]
    counts = [1 + index % MOST for index in range(size)]
    (path.parent / path.stem).mkdir(parents=True, exist_ok=True)
    for name, count in zip(names, counts, strict=True):
        draw(count, chance).save(path.parent / name)
    names = chance.sample(names, size) if shuffled else names
    rows = ({"prompt": QUESTION, "images": [name], "count": count} for name, count in zip(names, counts, strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def right_count(outputs, count):
    return [float(re.findall(r"\d+", output) == [str(right)]) for output, right in zip(outputs, count, strict=True)]


def main(folder="runs/count_shapes", shuffled=False, seed=0):
    import rlhf

    data = Path(f"{folder}_data")
    config = {
        "output_dir": folder,
        "seed": seed,
        # By default SmolVLM cuts a picture into 17 tiles, and one is enough here.
        "model": {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "image_options": {"size": {"longest_edge": SIDE}}},
        "datasets": [
            {"path": write_data(data / "train.jsonl", 120, 2 * seed, shuffled), "use": "train"},
            {"path": write_data(data / "test.jsonl", 100, 2 * seed + 1), "use": "eval"},
        ],
        "sampling": {"max_new_tokens": 6},
        "rl": {"algorithm": "grpo", "rollouts": 64, "group_size": 8, "iterations": 60, "epochs": 1, "kl_coef": 0},
        "optimizer": {"schedule": "linear"},
        "train": {"batch_size": 64, "eval_size": 100, "eval_every": 20, "checkpoint_every": 0},
    }
    return rlhf.train(config, rewards=right_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="runs/count_shapes")
    parser.add_argument("--shuffled", action="store_true", help="train on pictures that belong to other records")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
