"""Fetch media from the web. Anyone may send a URL, so it must not reach into the server's own network."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Collection, Sequence
from typing import Any

import aiohttp
from yarl import URL

from fusee.errors import RequestError
from fusee.inputs.media_files import MOST_BYTES, check_bytes
from fusee.version import VERSION

SECONDS, MOST_REDIRECTS, AT_ONCE = 30, 5, 8  # for all of one conversation's files; for each; for all
MOST_TOTAL_BYTES = 4 * MOST_BYTES
GLOBAL_UNICAST, NAT64 = ipaddress.ip_network("2000::/3"), ipaddress.ip_network("64:ff9b::/96")
# Reserved, but global to some or all versions of Python; and the address at which Azure's hosts serve their guests.
ALSO_INWARD = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "192.88.99.0/24", "3fff::/20", "168.63.129.16/32")))


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address not in GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in each for each in ALSO_INWARD)


async def fetch(
    urls: Collection[str], domains: Sequence[str] | None, take_room: Callable[[int], object] = int
) -> dict[str, bytes]:
    """With `domains`, from those hosts alone, wherever they are. `take_room` is told each piece's size as it comes."""
    fetched, total = dict[str, bytes](), 0

    async def get(session: aiohttp.ClientSession, url: str) -> None:
        nonlocal total
        try:
            async with await _follow(session, URL(url), domains) as response:
                check_bytes(response.content_length or 0)
                content = bytearray()
                async for piece in response.content.iter_any():
                    content += piece
                    total += len(piece)
                    check_bytes(len(content))
                    if total > MOST_TOTAL_BYTES:
                        raise RequestError(f"A conversation's files may have {MOST_TOTAL_BYTES} bytes together.")
                    take_room(len(piece))
                fetched[url] = bytes(content)
        except (aiohttp.ClientError, ValueError) as error:
            raise RequestError(f"Cannot fetch {url!r:.200}. {_cause(error)}") from None

    # The check is on the address that a socket is made for, so no answer from DNS and no redirect gets round it.
    connector = aiohttp.TCPConnector(limit=AT_ONCE, socket_factory=None if domains else _public_socket)
    headers = {"User-Agent": f"fusee/{VERSION}", "Accept-Encoding": "identity"}
    try:
        async with (
            aiohttp.ClientSession(connector=connector, headers=headers) as session,
            asyncio.timeout(SECONDS),
            asyncio.TaskGroup() as tasks,
        ):
            for url in urls:
                tasks.create_task(get(session, url))
    except TimeoutError:
        late = next((url for url in urls if url not in fetched), "")
        raise RequestError(f"Cannot fetch {late!r:.200} within {SECONDS} s.") from None
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return fetched


async def _follow(session: aiohttp.ClientSession, url: URL, domains: Sequence[str] | None) -> aiohttp.ClientResponse:
    for _ in range(MOST_REDIRECTS + 1):
        if url.scheme not in ("http", "https"):
            raise RequestError("It redirects to something other than http or https.")
        if domains and not {url.host, url.raw_host} & {each.lower().strip("[]") for each in domains}:
            raise RequestError("It leads to a host that is not among allowed_media_domains.")
        if (response := await session.get(url, allow_redirects=False)).status == 200:
            return response
        response.close()
        if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
            raise RequestError(f"Its host answers with the status {response.status}.")
        url = url.join(URL(response.headers["Location"]))
    raise RequestError(f"It redirects more than {MOST_REDIRECTS} times.")


def _public_socket(found: Any) -> socket.socket:
    family, kind, protocol, _, address = found
    if not is_public(address[0]):
        raise PermissionError("not a public address")
    return socket.socket(family, kind, protocol)


def _cause(error: Exception) -> str:
    """An inward host gets the message of an unknown one, which tells nothing of the network."""
    if isinstance(error, RequestError):
        return str(error)
    if isinstance(error, aiohttp.ClientSSLError):
        return "Its host's TLS certificate or handshake is not valid."
    if isinstance(error, aiohttp.ClientConnectorError):
        return "Its host cannot be reached, or is neither public nor among allowed_media_domains."
    return "It is not a valid URL." if isinstance(error, ValueError) else "Its host's answer is broken or cut off."
