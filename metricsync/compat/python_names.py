"""CPython's private names, and the one way in which we patch an object."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

_Object = TypeVar("_Object")


def thread_frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None


def is_foreign_thread(thread: threading.Thread) -> bool:
    """Whether it was started outside Python, as autograd's threads are."""
    return isinstance(thread, threading._DummyThread)


def copy_with(original: _Object, **attributes: object) -> _Object:
    """A shallow copy with some attributes replaced. Loaders refuse assignment, and some defeat `copy`."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy


class Patches(contextlib.ExitStack):
    """Replaces attributes until the stack is closed, even on an object that refuses assignment."""

    def replace(self, owner: object, name: str, value: object) -> None:
        if isinstance(owner, type):
            self.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)
            return
        own = vars(owner)
        if name in own:
            self.callback(own.__setitem__, name, own[name])
        else:
            self.callback(own.pop, name, None)
        own[name] = value

    def around(self, owner: object, name: str, function: Callable[..., object]) -> None:
        """Call `function(method, *arguments)` instead of an instance's method."""
        self.replace(owner, name, functools.partial(function, getattr(owner, name)))

    def before(self, owner: object, name: str, function: Callable[..., None], *arguments: object) -> None:
        """Call `function(*arguments)`, and then the method."""
        self.around(owner, name, functools.partial(_call_first, functools.partial(function, *arguments)))

    def after(self, owner: object, name: str, function: Callable[..., None], *arguments: object) -> None:
        """Call the method, and then `function(*arguments)` unless it raised."""
        self.around(owner, name, functools.partial(_call_last, functools.partial(function, *arguments)))


def replaced(owner: object, **attributes: object) -> Patches:
    """Give an object other attributes for the length of a `with` block."""
    patches = Patches()
    for name, value in attributes.items():
        patches.replace(owner, name, value)
    return patches


def _call_first(
    first: Callable[[], None], method: Callable[..., _Object], /, *args: object, **kwargs: object
) -> _Object:
    first()
    return method(*args, **kwargs)


def _call_last(
    last: Callable[[], None], method: Callable[..., _Object], /, *args: object, **kwargs: object
) -> _Object:
    result = method(*args, **kwargs)
    last()
    return result
