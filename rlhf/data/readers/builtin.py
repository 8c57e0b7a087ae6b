"""Small generated prompt sets, so that the demos need no download."""

import itertools
from collections.abc import Callable, Sequence

_LEADS = [
    "",
    "I thought ",
    "Honestly, ",
    "Overall, ",
    "To me, ",
    "In the end, ",
    "My friends said ",
    "Looking back, ",
    "Critics say ",
    "I have to say ",
]
_SUBJECTS = [
    "the movie",
    "this film",
    "the plot",
    "the acting",
    "the script",
    "the ending",
    "the cast",
    "this sequel",
    "the music",
    "the story",
    "the dialogue",
    "the lead actor",
    "the first half",
    "the camera work",
    "this remake",
    "the final scene",
    "the pacing",
    "the whole show",
    "the editing",
    "this comedy",
]
_VERBS = ["was", "is", "felt", "seemed", "was really", "turned out"]


def review_openers() -> list[str]:
    """Returns 1,200 openings of film reviews that could turn out positive or negative."""
    openers = (f"{lead}{subject} {verb}" for lead, subject, verb in itertools.product(_LEADS, _SUBJECTS, _VERBS))
    return [opener[0].upper() + opener[1:] for opener in openers]


def additions() -> list[dict[str, str]]:
    """Returns every sum of two two-digit numbers, in one order only, so that a held-out sum is unseen in either."""
    pairs = itertools.combinations_with_replacement(range(10, 100), 2)
    ordered = (pair if index % 2 else pair[::-1] for index, pair in enumerate(pairs))
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in ordered]


BUILTIN: dict[str, Callable[[], Sequence[object]]] = {"review_openers": review_openers, "additions": additions}
