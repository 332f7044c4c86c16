"""The bytes of an image or a clip, within one limit wherever they come from."""

import io
import os
from pathlib import Path

from fusee.errors import RequestError

MOST_BYTES = 2**26
Encoded = bytes | bytearray | os.PathLike


def opened(source: Encoded) -> io.BytesIO:
    if isinstance(source, os.PathLike):
        try:
            with Path(source).expanduser().open("rb") as file:
                source = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise RequestError(f"The file {str(source)!r:.200} cannot be read: {error.strerror}.") from None
    check_bytes(len(source))
    return io.BytesIO(source)


def check_bytes(size: int) -> None:
    if size > MOST_BYTES:
        raise RequestError(f"A media file may have at most {MOST_BYTES} bytes.")
