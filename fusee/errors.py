"""The errors that fusee raises on purpose. Each message names the cause, and the remedy if there is one."""


class FuseeError(Exception):
    """The base of every error below. The command prints these without a traceback."""


class SettingsError(FuseeError, ValueError):
    """An engine argument is out of range or not supported."""


class RequestError(FuseeError, ValueError):
    """A prompt or its sampling parameters cannot be served. Other requests are unharmed."""


class CheckpointError(FuseeError, OSError):
    """A model's files are missing, damaged or in a format that fusee does not read."""


class UnsupportedModelError(FuseeError, ValueError):
    """The model does something that fusee cannot compile correctly."""


class CapacityError(FuseeError, ValueError):
    """The model, or the requested length, does not fit in memory."""


class EngineError(FuseeError, RuntimeError):
    """The engine is closed, or its device failed."""
