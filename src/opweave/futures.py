"""`Future`: a value that will be there later."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

__all__ = ["Future", "collect_all", "wait_all"]

T = TypeVar("T")


class Future(Generic[T]):
    """Callbacks run in the thread that sets the value. For a collective, that is who waits."""

    def __init__(self, *, devices: Sequence[Any] | None = None) -> None:
        if devices:
            raise NotImplementedError("a Future can't have devices")
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        # Does the work that the value needs: all of it if given True, else what is ready.
        self._drive: Callable[[bool], object] = lambda block: None

    def done(self) -> bool:
        self._drive(False)
        return self._outcome.done()

    def wait(self) -> T:
        if not self._outcome.done():
            self._drive(True)
        return self._outcome.result()

    def value(self) -> T:
        if not self._outcome.done():
            raise RuntimeError("the Future has no value yet: wait() for it")
        return self._outcome.result()

    def set_result(self, result: T) -> None:
        self._outcome.set_result(result)

    def set_exception(self, result: BaseException) -> None:
        self._outcome.set_exception(result)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        self._outcome.add_done_callback(lambda _: callback(self))

    def then(self, callback: Callable[[Future[T]], Any]) -> Future[Any]:
        """The future of `callback(self)`, which is called once this one is done."""
        following: Future[Any] = Future()
        following._drive = self._drive

        def follow(_: object) -> None:
            try:
                result = callback(self)
            except Exception as error:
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
        while position < len(items) and items[position]._outcome.done():
            position += 1
        if position == len(items):
            collected.set_result(items)
        else:
            items[position].add_done_callback(lambda _: pass_on(position + 1))

    pass_on(0)
    return collected


def wait_all(futures: Sequence[Future[Any]]) -> list[Any]:
    return [each.wait() for each in futures]
