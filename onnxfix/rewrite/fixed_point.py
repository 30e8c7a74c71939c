"""The loop that repeats a round of rewrites until the result stops improving."""

from collections.abc import Callable
from typing import TypeVar

MOST_ROUNDS = 4  # a repair can make its neighbour illegal, but such chains are short, and must not become cycles

_State = TypeVar("_State")


def fixed_point(step: Callable[[_State], tuple[_State, bool]], state: _State, most: int = MOST_ROUNDS) -> _State:
    """`step` returns the next state, and whether another round could improve on that."""
    for _ in range(most):
        state, may_improve = step(state)
        if not may_improve:
            break
    return state
