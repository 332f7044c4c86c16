"""Messages between fusee's processes: MessagePack, each after its length. Nothing in them is a pickle."""

import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


def framed(message: Message) -> bytes:
    payload = msgspec.msgpack.encode(message, enc_hook=_from_array)
    return len(payload).to_bytes(4) + payload


class Unframer:
    def __init__(self, kinds: Any) -> None:
        self._decode, self._buffer = msgspec.msgpack.Decoder(kinds, dec_hook=_to_array).decode, bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that these bytes complete."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            with memoryview(buffer) as view:
                messages.append(self._decode(view[4:end]))
            del buffer[:end]
        return messages


class Line:
    """A socket that blocks, and the messages that have come over it."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        self.socket, self.unframer, self.arrived = connection, Unframer(kinds), deque[Any]()

    def send(self, message: Message) -> None:
        self.socket.sendall(framed(message))

    def read_some(self) -> None:
        if not (data := self.socket.recv(2**18)):
            raise ConnectionResetError
        self.arrived += self.unframer.feed(data)

    def receive(self) -> Any:
        while not self.arrived:
            self.read_some()
        return self.arrived.popleft()


def is_closed(connection: socket.socket, milliseconds: int | None = 0) -> bool:
    """Whether the other side has gone, or goes within that time. Nothing is read."""
    watch = select.poll()
    watch.register(connection, select.POLLRDHUP)
    return bool(watch.poll(milliseconds))


def exit_when_closed(connection: socket.socket, leave: Callable[[int], None] = os._exit) -> None:
    """End this process once the other side has gone, whatever its other threads are doing."""

    def wait() -> None:
        is_closed(connection, None)
        leave(0)

    threading.Thread(target=wait, daemon=True).start()


def _from_array(array: np.ndarray) -> tuple[str, tuple[int, ...], memoryview]:
    return array.dtype.str, array.shape, array.ravel().data


def _to_array(_: type, parts: tuple[str, list[int], bytes]) -> np.ndarray:
    dtype, shape, content = parts
    return np.frombuffer(bytearray(content), dtype).reshape(shape)
