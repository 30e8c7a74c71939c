"""The exceptions, and the messages for bugs. A node that cannot be repaired is a finding, not an exception."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from pathlib import Path

_logger = logging.getLogger("onnxfix")
trace = _logger.debug
_LONGEST_ERROR = 600


class OnnxfixError(Exception):
    """Bad usage or unreadable input. The message names the cause and the next step."""


class MismatchError(OnnxfixError):
    """Verification found a difference, so the result is not written."""


class DamagedFunction(OnnxfixError):
    """A local function cannot be inlined, so nothing can be said about the nodes in and behind it."""


class InternalError(OnnxfixError):
    """A bug in onnxfix, not in the model."""


class Unsupported(Exception):
    """Raised inside a pass: this node cannot be rewritten, and the message says why."""


class Unavailable(OnnxfixError):
    """A release or the null device cannot be set up on this machine."""


class BrokenRunner(OnnxfixError):
    """A runner, a command or a provider fails on the simplest model, so its other failures would mean nothing."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__("\n".join(filter(None, [message, traceback.rstrip()])))


class RunFailure(Exception):
    """A call raised, or its process crashed, hung or outgrew its memory."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class Hang(RunFailure):
    """A call did not finish within its time limit."""


def shortened(error: str) -> str:
    """A runtime's message, without a Rust backtrace. The cause stands at its start or at its end."""
    error, half = error.partition("Stack backtrace:")[0].strip(), _LONGEST_ERROR // 2
    return error if len(error) <= _LONGEST_ERROR + 5 else f"{error[:half]} ... {error[-half:]}"


def internal(where: str, error: BaseException) -> str:
    """The message for a bug in onnxfix itself."""
    return f"internal error in {where} ({error!r}). Please report it, with the traceback that --debug gives"


def users_pass_raised(name: str, error: BaseException) -> str:
    """The message for a bug in a user's own pass, with the line of their code if the traceback has one."""
    libraries = ("onnxfix", "onnxscript", "contextlib")
    places = (
        f" at {Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in libraries
    )
    return f"the pass {name} raised {error!r}{next(places, '')}"


class _NoRepeats(logging.Filter):
    """Drops repeated log lines. The planner asks a pass about a node once for each opset."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        return is_new


@contextlib.contextmanager
def owning_up(debug: bool) -> Iterator[None]:
    """Turn an unexpected exception into an `InternalError`. With `debug`, let it through and show the trace log."""
    handler, level = logging.StreamHandler(), _logger.level
    if debug and not _logger.handlers:
        handler.addFilter(_NoRepeats())
        _logger.addHandler(handler)
        _logger.setLevel(logging.DEBUG)
    try:
        yield
    except (OnnxfixError, OSError):
        raise
    except MemoryError as error:
        raise OnnxfixError("onnxfix ran out of memory") from error
    except Exception as error:
        if debug:
            raise
        raise InternalError(internal("onnxfix", error)) from error
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(level)
