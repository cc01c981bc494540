"""Passes open files to other processes, which fetch them when they read the message.

`multiprocessing.reduction.DupFd` does that only while the sender lives, and a worker often ends as
soon as it has put its result on a queue. So one that ends with files unfetched leaves this module
behind as a program, which is why it imports only the standard library.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import pickle
import select
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import NamedTuple, Protocol

_TOKEN_BYTES = 16
_PATIENCE_SECONDS, _POLL_SECONDS = 10.0, 0.25
# After the queues have been flushed, at -5.
_EXIT_PRIORITY = -10


class OpenFile(Protocol):
    @property
    def descriptor(self) -> int: ...


class _Inherited(NamedTuple):
    descriptor: int


class Ticket(NamedTuple):
    """Good for one descriptor, once. Only those who have read the message know the token."""

    address: str
    token: bytes

    def redeem(self) -> int:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self.address)
                connection.sendall(self.token)
                (descriptor,) = socket.recv_fds(connection, 1, 1)[1]
        except (OSError, ValueError) as error:
            raise RuntimeError(
                "can't receive a shared tensor: its sender was killed or is on another machine, "
                "its message was read before, or this process has too many open files"
            ) from error
        os.set_inheritable(descriptor, False)
        return descriptor


def _answer(listener: socket.socket, waiting: dict[bytes, OpenFile]) -> None:
    with suppress(OSError), listener.accept()[0] as connection:
        connection.settimeout(_PATIENCE_SECONDS)
        if (file := waiting.pop(connection.recv(_TOKEN_BYTES), None)) is not None:
            socket.send_fds(connection, [b"\0"], [file.descriptor])


def _is_called(listener: socket.socket, seconds: float | None = None) -> bool:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    return bool(poller.poll(seconds and 1000 * seconds))


class _Desk:
    """Holds this process's files until they are fetched."""

    def __init__(self) -> None:
        name = f"opweave-{os.urandom(8).hex()}"
        # Linux's abstract names leave nothing behind.
        is_abstract = sys.platform == "linux"
        self.address = f"\0{name}" if is_abstract else os.path.join(tempfile.gettempdir(), name)
        self.waiting: dict[bytes, OpenFile] = {}
        self.answering = threading.Lock()  # noqa: TID251  # a child starts without a desk
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(self.address)
        self.listener.listen()
        threading.Thread(target=self._serve, name="opweave-handover", daemon=True).start()

    def _serve(self) -> None:
        while _is_called(self.listener):
            with self.answering:
                _answer(self.listener, self.waiting)

    def close(self) -> None:
        """Stop for good. What still waits is served until the parent process ends."""
        self.answering.acquire()
        if not self.waiting or (parent := multiprocessing.parent_process()) is None:
            _remove(self.address)
            return
        files = {token: file.descriptor for token, file in self.waiting.items()}
        listening, silent = self.listener.fileno(), subprocess.DEVNULL
        with tempfile.TemporaryFile() as orders:
            pickle.dump((listening, files, parent.pid), orders)
            orders.seek(0)
            self.successor = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=orders,
                stdout=silent,
                stderr=silent,
                pass_fds={listening, *files.values()},
            )


def _remove(address: str | bytes) -> None:
    if os.path.isabs(address):
        os.unlink(address)


# This process's own, if it has sent anything. A race may open two, and both work.
_desks: list[_Desk] = []


def offer(file: OpenFile) -> Ticket:
    """Keep `file` open until another process redeems the ticket."""
    if not _desks:
        _desks.append(_Desk())
    ticket = Ticket(_desks[0].address, os.urandom(_TOKEN_BYTES))
    _desks[0].waiting[ticket.token] = file
    return ticket


def _close_desks() -> None:
    for desk in _desks:
        desk.close()


def _close_at_exit(_: object = None) -> None:
    # Ahead of need: a queue's thread may make the first offer when the exit has begun.
    multiprocessing.util.Finalize(None, _close_desks, exitpriority=_EXIT_PRIORITY)


def _forget_desks() -> None:
    while _desks:
        desk = _desks.pop()
        desk.waiting.clear()
        desk.listener.close()


def _succeed() -> None:
    listening, files, parent = pickle.load(sys.stdin.buffer)
    waiting: dict[bytes, OpenFile] = {token: _Inherited(each) for token, each in files.items()}
    with socket.socket(fileno=listening) as listener:
        with suppress(ProcessLookupError):
            while waiting:
                os.kill(parent, 0)  # only asks whether it lives
                if _is_called(listener, _POLL_SECONDS):
                    _answer(listener, waiting)
        _remove(listener.getsockname())


if __name__ == "__main__":
    _succeed()
else:
    _close_at_exit()
    multiprocessing.util.register_after_fork(_close_at_exit, _close_at_exit)
    os.register_at_fork(after_in_child=_forget_desks)
