"""Lays out a logged trace: its text coloured by the advantages, and a line of the critic's values."""

from dataclasses import dataclass
from typing import NamedTuple

from rlhf.redaction import redact
from rlhf.types import Json


class Piece(NamedTuple):
    text: str
    advantage: float
    value: float  # what the critic expected before this piece


@dataclass
class Trace:
    pieces: list[Piece]
    low: float  # these two and `strongest` are shared by an iteration's traces, so that they can be compared
    high: float
    strongest: float

    @property
    def line(self) -> str:
        """The points of an SVG polyline in a box of 100 by 100."""
        width, height = max(1, len(self.pieces) - 1), self.high - self.low
        heights = [(self.high - piece.value) / height if height else 0.5 for piece in self.pieces]
        return " ".join(f"{100 * index / width:.1f},{100 * y:.0f}" for index, y in enumerate(heights))

    def opacity(self, piece: Piece) -> str:
        return f"{0.7 * abs(piece.advantage) / (self.strongest or 1):.2f}"


def traces_of(rows: list[dict[str, Json]]) -> list[Trace | None]:
    """One for each row of an iteration, or None where the row has none."""
    found = [_pieces(row["trace"]) if "trace" in row else [] for row in rows]
    values = [piece.value for pieces in found for piece in pieces]
    strongest = max((abs(piece.advantage) for pieces in found for piece in pieces), default=0)
    return [Trace(pieces, min(values), max(values), strongest) if pieces else None for pieces in found]


def _pieces(trace: dict[str, Json]) -> list[Piece]:
    text, ends = trace["text"], trace["ends"]
    # Redaction moves the offsets, and a secret that is cut into pieces would escape the page's own redaction.
    if len(redact(text)) != ends[-1] or redact(text) != text:
        return []
    columns = zip([0, *ends], ends, trace["advantages"], trace["values"], strict=False)
    return [Piece(text[start:end], float(advantage), float(value)) for start, end, advantage, value in columns]
