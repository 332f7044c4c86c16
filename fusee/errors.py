"""The errors that fusee raises on purpose. Each message names the cause, and the remedy if there is one."""

import math
from numbers import Integral


class FuseeError(Exception):
    """The base of every error below. The command prints these without a traceback."""


class SettingsError(FuseeError, ValueError):
    """An engine argument is out of range or not supported."""


class RequestError(FuseeError, ValueError):
    """A prompt or its sampling parameters cannot be served. Other requests are unharmed."""


class CheckpointError(FuseeError, OSError):
    """A model's files are missing, damaged or in a format that fusee does not read."""


class ArtifactError(FuseeError, OSError):
    """A compiled artifact is damaged, cannot be written, or does not fit the model, the settings or the GPU."""


class UnsupportedModelError(FuseeError, ValueError):
    """The model does something that fusee cannot compile correctly."""


class AccuracyError(FuseeError, RuntimeError):
    """`fusee check` found that fusee's results differ from those of transformers."""


class CapacityError(FuseeError, ValueError):
    """The model, or the requested length, does not fit in memory."""


class EngineError(FuseeError, RuntimeError):
    """The engine is closed, or its device failed."""


def check_integer(error: type[FuseeError], name: str, value: object, least: int, most: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= (math.inf if most is None else most):  # type: ignore[call-overload]
        allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise error(f"{name} must be an integer {allowed}, not {value!r:.60}.")


def summary(error: BaseException) -> str:
    """A library's error as one line, to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def gibibytes(size: float) -> str:
    """A size in bytes, for a message."""
    return f"{size / 2**30:.2f} GiB" if size >= 2**28 else f"{size / 2**20:.2f} MiB"


def too_long(name: str, size: str, most: int) -> RequestError:
    """Clients that shorten a conversation and try again look for the words of the second sentence."""
    return RequestError(
        f"{name} is too long: it has {size}, and max_model_len is {most}. "
        f"This model's maximum context length is {most} tokens, for the prompt and at least one token of output."
    )
