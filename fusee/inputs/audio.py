"""A clip as mono samples at a model's rate. One that is too long or too short is refused, never cut or padded."""

from numbers import Real
from typing import Any

import numpy as np

from fusee.errors import RequestError
from fusee.inputs.media_files import Encoded, opened

LEAST_RATE, MOST_RATE, MOST_CHANNELS = 1000, 384_000, 8
COUNTED_SECONDS = 60  # more than any model takes, and what a file counts as if its header has no length


def read_audio(source: object, rate: int, shortest: float, longest: float) -> np.ndarray:
    """The lengths are in seconds. Samples that come with no rate have the model's."""
    if isinstance(source, Encoded):
        samples, own_rate = _decode(source, longest)
    else:
        given, own_rate = source if isinstance(source, tuple | list) and len(source) == 2 else (source, rate)
        samples = _as_frames(given)
        _check_layout(own_rate, samples.shape[1])
    if not shortest <= (seconds := len(samples) / own_rate) <= longest:
        raise RequestError(f"The clip lasts {seconds:.6g} s, and this model takes {shortest:g} to {longest:g} s.")
    mono: np.ndarray = _as_floats(samples).mean(1)
    if not np.isfinite(mono).all():
        raise RequestError("The clip has samples that are not finite.")
    if own_rate == rate:
        return mono
    import soxr

    resampled: np.ndarray = soxr.resample(mono, own_rate, rate)
    return resampled


def count_samples(source: object) -> int:
    """That decoding could make, by the header. A file that will be refused counts as none."""
    if not isinstance(source, Encoded):
        return 0
    import soundfile

    try:
        facts = soundfile.info(opened(source))
    except (soundfile.LibsndfileError, RequestError):
        return 0
    return int(min(facts.frames, COUNTED_SECONDS * facts.samplerate) * facts.channels)


def _decode(source: Encoded, longest: float) -> tuple[np.ndarray, int]:
    import soundfile

    try:
        with soundfile.SoundFile(opened(source)) as file:
            _check_layout(file.samplerate, file.channels)
            # A header may lack the length or be wrong about it, so the limit is on what is decoded.
            most = int(longest * file.samplerate)
            if len(samples := file.read(most + 1, "float32", always_2d=True)) > most:
                raise RequestError(f"The clip lasts longer than {longest:g} s, which is the most this model takes.")
            return samples, file.samplerate
    except soundfile.LibsndfileError as error:
        raise RequestError(f"The file cannot be read as WAV, FLAC, MP3 or Ogg audio: {error.error_string}") from None


def _as_frames(given: Any) -> np.ndarray:
    """[frames, channels]. Libraries differ in which comes first, and there are more frames than channels."""
    is_numbers = isinstance(given, list) and all(isinstance(each, Real) for each in given)
    samples = np.asarray(given, np.float32) if is_numbers else np.asarray(given if hasattr(given, "__array__") else "")
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32, np.uint8)):
        raise RequestError(
            "A clip must be (samples, rate), a file's bytes or a pathlib.Path. Samples are floats, or PCM integers."
        )
    return samples[:, None] if samples.ndim == 1 else samples.T if len(samples) < samples.shape[1] else samples


def _as_floats(samples: np.ndarray) -> np.ndarray:
    floats = samples.astype(np.float32, copy=False)
    if samples.dtype.kind == "f":
        return floats
    full: int = 2 ** (8 * samples.itemsize - 1)
    return floats / full - (samples.dtype.kind == "u")


def _check_layout(rate: Any, channels: int) -> None:
    if not isinstance(rate, Real) or not LEAST_RATE <= float(rate) <= MOST_RATE:
        raise RequestError(f"A clip's rate must be from {LEAST_RATE} to {MOST_RATE} Hz, not {rate!r:.60}.")
    if not 1 <= channels <= MOST_CHANNELS:
        raise RequestError(f"A clip may have 1 to {MOST_CHANNELS} channels, not {channels}.")
