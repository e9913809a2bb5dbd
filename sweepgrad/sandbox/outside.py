"""Call an object's methods in a process that stays outside a rank's sandbox, and so sees the disk as it is."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
PULSE_S = 0.5  # between signs of life, while a call copies large files


class Outside(Generic[T]):
    """Make it before the sandbox is entered. Its process ends with the rank."""

    def __init__(self, thing: T, waiting: Callable[[], None]) -> None:
        self.waiting = waiting
        self._connection, other = multiprocessing.Pipe()
        if os.fork() == 0:
            self._connection.close()
            _serve(thing, other)
        other.close()

    def call(self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        self._connection.send((method, args, kwargs))
        while not self._connection.poll(PULSE_S):
            self.waiting()
        result: R | OSError = self._connection.recv()
        if isinstance(result, OSError):
            raise result
        return result


def _serve(thing: Any, connection: Connection) -> NoReturn:
    try:
        while True:
            method, args, kwargs = connection.recv()
            try:
                result = method(thing, *args, **kwargs)
            except OSError as error:
                result = error
            connection.send(result)
    finally:
        os._exit(0)
