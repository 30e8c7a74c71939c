"""Recognises a runtime's error message, however a terminal has wrapped it."""

import re
from collections.abc import Iterable

from onnxfix.legality import RUNTIMES
from onnxfix.legality.kinds import KINDS, Kind
from onnxfix.runtimes.runtime import Message


def explanations() -> dict[str, Kind]:
    """By name: each kind of problem, and each message that has an explanation of its own."""
    return KINDS | {message.name: message.meaning for message in _messages() if message.meaning}


def kind_of_problem(error: str) -> str | None:
    """The likeliest kind of problem behind an error message."""
    if name := _first_match((message for message in _messages() if not message.meaning), error):
        return name
    from onnxfix.legality.quirk import quirks_of  # this imports onnx, which takes a while

    known = (quirk for quirk in quirks_of(*RUNTIMES.values()) if quirk.error)
    return next((quirk.kind for quirk in known if quirk.error in _unwrapped(error)), None)


def diagnose(error: str) -> str | None:
    """The key of `explanations()` that says as much about an error message as is certain."""
    # The reference runtime comes last: it wraps its providers' messages in its own, and its signs are the broadest.
    others = [message for runtime in RUNTIMES.values() if not runtime.is_reference for message in runtime.messages()]
    if name := _first_match(sorted(others, key=lambda message: message.is_last_resort), error):
        return name
    own = [message for message in _messages() if message.meaning]
    name = _first_match((message for message in own if not message.is_last_resort), error) or kind_of_problem(error)
    if name in (None, "damaged"):  # the last guess among the kinds
        return _first_match((message for message in own if message.is_last_resort), error) or name
    return name


def _messages() -> list[Message]:
    return [message for runtime in RUNTIMES.values() for message in runtime.messages()]


def _first_match(messages: Iterable[Message], error: str) -> str | None:
    text = _unwrapped(error)
    return next((one.name for one in messages if any(re.search(sign, text, re.I) for sign in one.signs)), None)


def _unwrapped(error: str) -> str:
    return " ".join(re.sub(r"\\(?=['\"])", "", error).split())
