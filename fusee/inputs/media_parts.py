"""The images and clips in a conversation, and where each comes from."""

import base64
import binascii
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from fusee.errors import RequestError


class Part(NamedTuple):
    modality: str
    source: object  # a string is a URL

    @property
    def web_address(self) -> str | None:
        is_web = isinstance(self.source, str) and self.source[:8].lower().startswith(("http://", "https://"))
        return str(self.source) if is_web else None


def media_part(part: Any) -> Part | None:
    """In OpenAI's spellings, vLLM's, or transformers'."""
    if not isinstance(part, Mapping):
        return None
    match part:
        case {"image_url": {"url": str(url)} | str(url)}:
            return Part("image", url)
        case {"audio_url": {"url": str(url)} | str(url)}:
            return Part("audio", url)
        case {"input_audio": {"data": str(data)}}:
            return Part("audio", data if data.startswith("data:") else f"data:;base64,{data}")
        case {"type": "image" | "audio" as modality, "url": str(url)}:
            return Part(modality, url)
    named = (name for name in ("image_pil", "image", "audio") if part.get(name) is not None)
    return next((Part(name.removesuffix("_pil"), part[name]) for name in named), None)


def web_addresses(parts: Sequence[Part]) -> list[str]:
    return list(dict.fromkeys(filter(None, (each.web_address for each in parts))))


def media_data(parts: Sequence[Part], fetched: Mapping[str, bytes], local_folder: object) -> dict[str, list[object]]:
    """As a prompt's `multi_modal_data`. `fetched` has the content of each web address."""
    data: dict[str, list[object]] = {}
    for part in parts:
        source = fetched[part.web_address] if part.web_address else part.source
        data.setdefault(part.modality, []).append(_local(source, local_folder) if isinstance(source, str) else source)
    return data


def _local(url: str, folder: Any) -> bytes | Path:
    match url[:5].lower():
        case "data:":
            return _inline(url)
        case "file:" if not folder:
            raise RequestError("A file: URL needs allowed_local_media_path (--allowed-local-media-path).")
        case "file:":
            return _within(url, Path(folder).expanduser().resolve())
    raise RequestError(f"A media URL must begin with http://, https://, data: or file:, not {url[:40]!r}.")


def _inline(url: str) -> bytes:
    head, _, content = url.partition(",")
    try:
        data = unquote_to_bytes(content)
        if not head.lower().endswith(";base64"):
            return data
        letters = b"".join(data.split()).rstrip(b"=").translate(bytes.maketrans(b"-_", b"+/"))  # either alphabet
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except (binascii.Error, UnicodeError) as error:
        raise RequestError(f"The media data is not valid base64: {error}.") from None


def _within(url: str, folder: Path) -> Path:
    """One message for all causes, so that it tells nothing of files outside the folder."""
    try:
        address = urlsplit(url)
        path = Path(os.path.realpath(unquote(address.path)))
        if address.netloc in ("", "localhost") and path.is_relative_to(folder) and path.is_file():
            return path
    except (OSError, ValueError):
        pass
    raise RequestError(f"{url!r:.200} is not a file within allowed_local_media_path.")
