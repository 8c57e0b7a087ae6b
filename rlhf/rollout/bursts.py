"""Runs several decoding steps without waiting for the device, and reads their tokens back later."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.backends import backend_for
from rlhf.models.forward.packed_model import CachedDecoder
from rlhf.models.language_model import Decoder
from rlhf.models.layers.routing import compact
from rlhf.rollout.draws import Choice
from rlhf.rollout.sampling import Response
from rlhf.types import Ints

_DRAWN = 3  # a draw gives an id, its log-prob and a cutoff


class Burst:
    """The steps of the rows that were live at its launch."""

    _last: Tensor  # each row's last token

    def __init__(self, turns: Sequence[Response], count: int) -> None:
        self.turns, self.count = turns, count
        self._rows = {id(turn): row for row, turn in enumerate(turns)}

    def steps_of(self, turn: Response) -> int:
        return self.count if id(turn) in self._rows else 0

    def launch(self, decoder: Decoder, choose: Choice, width: int, device: torch.device, unread: "Burst") -> None:
        """`width` is the size of a row's noise. The previous burst's tokens, `unread`, are still on the device."""
        backend, turns = backend_for(device), self.turns
        tokens = backend.upload([(turn.ids or turn.prompt)[-1] for turn in turns])
        if unread.turns:
            sources = [unread._rows.get(id(turn), len(unread.turns) + row) for row, turn in enumerate(turns)]
            tokens = torch.cat([unread._last, tokens]).index_select(0, backend.upload(sources))
        steps = backend.upload([len(turn.ids) + unread.steps_of(turn) for turn in turns])
        noise, drawn = backend.upload(_noise(turns, self.count, width), torch.float32), []
        for offset in range(self.count):
            if isinstance(decoder, CachedDecoder):
                hidden, tokens, *rest = decoder.step_and_choose(choose, tokens, steps + offset, noise[:, offset])
            else:
                hidden, logits = decoder.step(tokens)
                tokens, *rest = choose(logits, steps + offset, noise[:, offset])
            drawn.append((hidden, tokens, *rest))
        self._states, *columns = (torch.stack(column, 1) for column in zip(*drawn, strict=True))
        self._routes = backend.download(columns.pop()) if len(columns) > _DRAWN else None
        self._last, self._table = tokens, backend.download(torch.stack(columns, 1))  # fp32 holds an id exactly

    def read(self, with_states: bool) -> Iterator[tuple[Response, Tensor | None, Ints | None, list[list[float]]]]:
        """Yields each row's hidden states, its routes, and its ids, log-probs and cutoffs."""
        if self.turns:
            states = self._states.unbind() if with_states else [None] * len(self.turns)
            routes = compact(self._routes().numpy()) if self._routes else [None] * len(self.turns)
            yield from zip(self.turns, states, routes, self._table().tolist(), strict=True)


NO_BURST = Burst((), 0)


def _noise(turns: Sequence[Response], count: int, width: int) -> np.ndarray:
    """Each row has its own generator, so that its tokens do not depend on the batch."""
    noise, exact = np.empty((len(turns), count, width), np.float32), np.empty((count, width))
    for row, turn in zip(noise, turns, strict=True):
        row[:] = turn.generator.standard_exponential(out=exact)
    return noise
