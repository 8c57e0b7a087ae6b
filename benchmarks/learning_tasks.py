"""The tasks of benchmarks/learning.py. Each sets a model, data, a reward and a budget, and no key of a method."""

import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import rlhf

VOCABULARY = 2048
NUMBERS, GUESSES = 7, 3
RULES = f"Guess my number from 1 to {NUMBERS}."
PHRASES = ["I think it is {}.", "I would say {}.", "It could be {}.", "Let me try {}."]


class Task(NamedTuple):
    title: str
    config: dict
    arguments: dict  # of `rlhf.train`


def small_model(folder: Path) -> str:
    """pythia-14m with only its commonest tokens, since the output head would take most of a run's time."""
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    if not (path := folder / "small").exists():
        whole = AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
        spec = json.loads(whole.backend_tokenizer.to_str())
        kept = {token: index for token, index in spec["model"]["vocab"].items() if index < VOCABULARY}
        spec["model"] |= {"vocab": kept, "merges": [pair for pair in spec["model"]["merges"] if "".join(pair) in kept]}
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < VOCABULARY]
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        model = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-14m", dtype="float32")
        model.resize_token_embeddings(VOCABULARY)
        model.save_pretrained(path)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=whole.eos_token).save_pretrained(path)
    return str(path)


def early_letter(outputs):
    return [float("e" in re.sub("[^a-z]", "", output.lower())[:4]) for output in outputs]


def long(folder: Path) -> Task:
    config = {
        "model": {"name": small_model(folder)},
        "datasets": [{"path": "builtin:review_openers", "val_split": 0.25}],
        "sampling": {"min_new_tokens": 100, "max_new_tokens": 100},
        "rl": {"iterations": 18},
        "train": {"eval_every": 3},
    }
    return Task("100 tokens, of which the first decide", config, {"rewards": early_letter})


class GuessingGame:
    def reset(self, secret):
        self.secret = secret

    def step(self, reply):
        if not (digit := re.search(r"\d", reply)):
            return "Say a number.", 0.0, False
        if (guess := int(digit[0])) == self.secret:
            return "Right.", 1.0, True
        return "Higher." if guess < self.secret else "Lower.", 0.0, False


def careless_game(generator: random.Random) -> dict:
    """A game by a player who heeds the hints half of the time."""
    game, possible, messages, hint = GuessingGame(), range(1, NUMBERS + 1), [], RULES
    game.reset(generator.choice(possible))
    for _ in range(GUESSES):
        guess = generator.choice(possible if generator.random() < 0.5 else range(1, NUMBERS + 1))
        reply = generator.choice(PHRASES).format(guess)
        messages += [{"role": "user", "content": hint}, {"role": "assistant", "content": reply}]
        hint, _, is_won = game.step(reply)
        if is_won:
            break
        possible = [number for number in possible if (number > guess if hint == "Higher." else number < guess)]
    return {"messages": messages}


def taught_from_scratch(folder: Path, name: str, make_record, count: int) -> str:
    """A Llama of two layers, trained from random weights on `count` generated records."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

    if not (path := folder / name / "model").exists():
        set_seed(0)
        shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **shape))
        config = {
            "output_dir": str(path.parent),
            "overwrite": True,
            "optimizer": {"lr": 1e-3, "schedule": "linear", "warmup_steps": 20},
            "train": {"batch_size": 32, "eval_every": 0, "checkpoint_every": 0},
        }
        generator, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(small_model(folder))
        records = [make_record(generator) for _ in range(count)]
        rlhf.train(config, trainer="sft", model=model, tokenizer=tokenizer, prompts=records)
    return str(path)


def game(folder: Path) -> Task:
    player = taught_from_scratch(folder, "player", careless_game, 30_000)
    games = [{"prompt": [{"role": "user", "content": RULES}], "secret": 1 + index % NUMBERS} for index in range(280)]
    config = {
        "model": {"name": player},
        "sampling": {"max_new_tokens": 12, "max_turns": GUESSES},
        "rl": {"iterations": 60},
        "train": {"eval_every": 10},
        "optimizer": {"lr": 1e-4},  # the default suits pretrained weights, and hardly moves these
    }
    return Task("the guessing game", config, {"prompts": games, "eval_prompts": games, "environment": GuessingGame})


def sums(folder: Path) -> Task:
    system = "You are a calculator. Reply with only the equation and its result."
    equation = {"pattern": r"\d+ \+ \d+ = \d+\.?", "full_match": True}
    config = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "datasets": [{"path": "builtin:additions", "system": system, "val_split": 0.1}],
        "rewards": [
            {"function": "reward_models.rules:final_answer", "name": "correct"},
            {"function": "reward_models.rules:regex", "args": equation, "name": "format", "weight": 0.5},
        ],
        "sampling": {"max_new_tokens": 16},
        "rl": {"iterations": 6},
        "train": {"eval_every": 3},
    }
    return Task("sums", config, {})


def sentiment(folder: Path) -> Task:
    config = {
        "model": {"name": "EleutherAI/pythia-70m"},
        "datasets": [{"path": "builtin:review_openers", "val_split": 0.25}],
        "rewards": [{"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "label": "POSITIVE"}],
        "sampling": {"max_new_tokens": 16},
        "rl": {"iterations": 8},
        "train": {"eval_every": 2},
    }
    return Task("sentiment", config, {})


def question(generator: random.Random, care: float = 1.0) -> dict:
    """Two in five are trivial, two in five cannot be known, and one in five is right with the chance `care`."""
    digits, kind = [str(digit) for digit in generator.sample(range(10), 4)], generator.randrange(5)
    listed = " ".join(digits)
    if kind < 2:
        return {"prompt": f"The first of {listed}?", "answer": digits[0], "completion": digits[0]}
    if kind < 4:
        secret, guess = (" ".join(generator.choices("0123456789", k=3)) for _ in range(2))
        return {"prompt": f"The code of {listed}?", "answer": secret, "completion": guess}
    name, answer = generator.choice([("largest", max(digits)), ("smallest", min(digits))])
    reply = answer if generator.random() < care else generator.choice("0123456789")
    return {"prompt": f"The {name} of {listed}?", "answer": answer, "completion": reply}


def careless_student(folder: Path) -> str:
    """It learns the skill, and then learns to use it only a third of the time."""
    careful = taught_from_scratch(folder, "careful", question, 100_000)
    if not (path := folder / "student" / "model").exists():
        generator = random.Random(2)
        config = {
            "output_dir": str(path.parent),
            "overwrite": True,
            "model": {"name": careful},
            "optimizer": {"lr": 2e-4, "schedule": "linear"},
            "train": {"batch_size": 32, "eval_every": 0, "checkpoint_every": 0},
        }
        rlhf.train(config, trainer="sft", prompts=[question(generator, care=0.25) for _ in range(6000)])
    return str(path)


def exact(outputs, answer):
    return [float(output.strip() == right) for output, right in zip(outputs, answer, strict=True)]


def uneven(folder: Path) -> Task:
    generator = random.Random(1)
    questions = list({each["prompt"]: each for each in (question(generator) for _ in range(1600))}.values())
    config = {
        "model": {"name": careless_student(folder)},
        "sampling": {"max_new_tokens": 5},
        "rl": {"iterations": 60},
        "train": {"eval_every": 5, "eval_size": 1024},
    }
    arguments = {"prompts": questions[:300], "eval_prompts": questions[300:], "rewards": exact}
    return Task("mostly trivial or impossible", config, arguments)


TASKS = {"long": long, "game": game, "sums": sums, "sentiment": sentiment, "uneven": uneven}
