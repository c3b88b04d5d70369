"""A local socket between processes of one user that have the same multiprocessing key.

Its name is abstract, so that a killed process leaves no file. Such a name has no permissions, so both ends check.
"""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import os
import socket
import struct
import threading
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Callable

_CREDENTIALS = struct.Struct("iII")


def listen(answer: Callable[[bytes], bytes]) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address(os.getpid()))
    listener.listen()
    threading.Thread(target=_accept, args=(listener, answer), name="tensortap", daemon=True).start()


def ask(pid: int, request: bytes) -> bytes | None:
    """None if that process does not listen."""
    with socket.socket(socket.AF_UNIX) as peer:
        if peer.connect_ex(address(pid)) or not _is_this_user(peer):
            return None
        with _connection(peer) as connection:
            answer_challenge(connection, _key())
            deliver_challenge(connection, _key())
            connection.send_bytes(request)
            return connection.recv_bytes()


def address(pid: int) -> str:
    """Containers on the host's network share these names, and may have equal process ids and users."""
    return f"\0tensortap-{hashlib.sha256(_key()).hexdigest()[:16]}-{pid}"


def _accept(listener: socket.socket, answer: Callable[[bytes], bytes]) -> None:
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            if _is_this_user(peer):
                # A thread for each, so that a peer that says nothing holds up no other.
                threading.Thread(target=_serve, args=(_connection(peer), answer), daemon=True).start()


def _serve(connection: Connection, answer: Callable[[bytes], bytes]) -> None:
    with contextlib.suppress(OSError, EOFError, multiprocessing.AuthenticationError), connection:
        deliver_challenge(connection, _key())
        answer_challenge(connection, _key())
        connection.send_bytes(answer(connection.recv_bytes()))


def _is_this_user(peer: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _connection(peer: socket.socket) -> Connection:
    # The host may have given all sockets a timeout.
    peer.setblocking(True)
    return Connection(peer.detach())


def _key() -> bytes:
    return multiprocessing.current_process().authkey
