"""Sends objects between processes. Arrays go straight from one's memory to the other's, with no copy on either side."""

import os
import pickle
from multiprocessing.connection import Connection
from typing import Any


def send(pipe: Connection, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(message, 5, buffer_callback=buffers.append)), *(each.raw() for each in buffers)]
    pipe.send([part.nbytes for part in parts])
    with os.fdopen(pipe.fileno(), "wb", closefd=False) as stream:
        stream.writelines(parts)


def receive(pipe: Connection) -> Any:
    parts = [bytearray(size) for size in pipe.recv()]
    for part in parts:
        rest = memoryview(part)
        while rest:
            if not (count := os.readv(pipe.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return pickle.loads(parts[0], buffers=parts[1:])
