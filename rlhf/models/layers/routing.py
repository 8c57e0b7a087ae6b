"""Records which experts each token went to, and sends it to the same ones later (Ma et al. 2025).

Near a tie, rounding decides a router's choice, so the trainer's pass would not always choose as the sampler's did.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.backends import backend_for
from rlhf.types import Ints

# Takes a router, its scores [tokens, experts] and the chosen experts [tokens, k]. Returns the weights of those.
Weigh = Callable[[Any, Tensor, Tensor], Tensor]


class Routing:
    """The routing of one forward pass. Routes are [tokens, layers with experts, k], with each token's k in order."""

    def __init__(self, rows: Sequence[Ints] = (), replayed: Tensor | None = None) -> None:
        """`rows` are those of each sequence. With `replayed` routes, the routers' own choices are only recorded."""
        self.rows, self.replayed = rows, replayed
        self.chosen: dict[int, Tensor] = {}

    def routes(self) -> Tensor:
        return torch.stack(list(self.chosen.values()), 1).sort().values.to(torch.int16)

    def download(self) -> Callable[[], list[Ints]]:
        """Starts a copy to the host. The result returns each sequence's routes."""
        routes, rows = self.routes(), self.rows
        copy = backend_for(routes.device).download(routes)
        return lambda: [compact(copy().numpy()[own]) for own in rows]

    def rerouted(self) -> Tensor | None:
        """Returns whether the replay overruled any of a row's routers, or None if nothing was replayed."""
        return None if self.replayed is None else (self.routes() != self.replayed).flatten(1).any(1)


def compact(routes: Ints) -> Ints:
    """Routes are by far the largest part of an episode, and most models' fit in bytes."""
    return routes.astype(np.min_scalar_type(routes.max(initial=0)))


def with_routes_hashed(ids: Ints, routes: Ints) -> Ints:
    """Returns a number for each token. Two tokens have the same one only if their ids and their routes are equal."""
    factors = np.random.default_rng(0).integers(1 << 62, size=routes[0].size)
    return ids + routes.reshape(len(ids), -1) @ factors


class RouterHooks:
    """A router is not given the layout, so a hook on the layer's mixer passes it on.

    Unlike a hook on the layer itself, that one also fires when gradient checkpointing reruns the layer.
    """

    _routing: Routing | None = None

    def __init__(self, index: int, weigh: Weigh, mixer: nn.Module, router: nn.Module) -> None:
        """`index` counts the layers with experts."""
        self.index, self.weigh = index, weigh
        mixer.register_forward_pre_hook(self._begin, with_kwargs=True)
        router.register_forward_hook(self._route)

    def _begin(self, _: nn.Module, __: object, options: dict[str, Any]) -> None:
        self._routing = getattr(options.get("layout"), "routing", None)

    def _route(self, router: nn.Module, _: object, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        routing, self._routing = self._routing, None
        if routing is None:
            return output
        order = 1 if output[0].is_floating_point() else -1  # Granite's are reversed in early transformers 5
        scores, weights, chosen = output[::order]
        routing.chosen.setdefault(self.index, chosen)
        if routing.replayed is None:
            return output
        chosen = routing.replayed[:, self.index].long()
        return (scores, self.weigh(router, scores, chosen).to(weights.dtype), chosen)[::order]
