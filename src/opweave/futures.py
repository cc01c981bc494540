"""`Future`: a value that will be there later."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from opweave.native.locks import renewed_lock

__all__ = ["Future", "collect_all", "wait_all"]

T = TypeVar("T")
_lock = renewed_lock()


class Future(Generic[T]):
    """Callbacks run in the thread that sets the value. For a collective, that is who waits."""

    def __init__(self, *, devices: Sequence[Any] | None = None) -> None:
        if devices:
            raise NotImplementedError("a Future can't have devices")
        self._is_set = threading.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Future[T]], object]] = []
        # Does the work that the value needs: all of it if given True, else what is ready.
        self._drive: Callable[[bool], object] = lambda block: None

    def done(self) -> bool:
        self._drive(False)
        return self._is_set.is_set()

    def wait(self) -> T:
        self._drive(True)
        self._is_set.wait()
        return self.value()

    def value(self) -> T:
        if not self._is_set.is_set():
            raise RuntimeError("the Future has no value yet: wait() for it")
        if self._error is not None:
            raise self._error
        return self._result

    def _set(self, result: Any, error: BaseException | None) -> None:
        with _lock:
            if self._is_set.is_set():
                raise RuntimeError("a Future can be set only once")
            self._result, self._error, self._drive = result, error, lambda block: None
            callbacks, self._callbacks = self._callbacks, []
            self._is_set.set()
        for callback in callbacks:
            callback(self)

    def set_result(self, result: T) -> None:
        self._set(result, None)

    def set_exception(self, result: BaseException) -> None:
        self._set(None, result)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        with _lock:
            if not self._is_set.is_set():
                self._callbacks.append(callback)
                return
        callback(self)

    def then(self, callback: Callable[[Future[T]], Any]) -> Future[Any]:
        """The future of `callback(self)`, which is called once this one is done."""
        following: Future[Any] = Future()
        following._drive = self._drive

        def follow(_: object) -> None:
            try:
                result = callback(self)
            except Exception as error:  # noqa: BLE001
                following.set_exception(error)
            else:
                following.set_result(result)

        self.add_done_callback(follow)
        return following


def collect_all(futures: Sequence[Future[Any]]) -> Future[list[Future[Any]]]:
    """A future of the list, which is done when all of its items are."""
    items, collected = list(futures), Future[list[Future[Any]]]()
    collected._drive = lambda block: [each._drive(block) for each in items]

    def pass_on(position: int) -> None:
        while position < len(items) and items[position]._is_set.is_set():
            position += 1
        if position == len(items):
            collected.set_result(items)
        else:
            items[position].add_done_callback(lambda _: pass_on(position + 1))

    pass_on(0)
    return collected


def wait_all(futures: Sequence[Future[Any]]) -> list[Any]:
    return [each.wait() for each in futures]
