"""Small model-written prompt sets, so that the demo needs no download."""

import itertools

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
    """1,200 starts of film reviews that could go either way."""
    openers = (f"{lead}{subject} {verb}" for lead, subject, verb in itertools.product(_LEADS, _SUBJECTS, _VERBS))
    return [opener[0].upper() + opener[1:] for opener in openers]


BUILTIN = {"review_openers": review_openers}
