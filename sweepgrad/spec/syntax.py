"""`ast.parse`, one thread at a time. Before Python 3.11.8, two at once can end in a SystemError (gh-106905)."""

import ast
import threading

_lock = threading.RLock()


def module(code: bytes) -> ast.Module:
    with _lock:
        return ast.parse(code)


def expression(code: str) -> ast.expr:
    with _lock:
        return ast.parse(code, mode="eval").body
