"""Runs our code around methods of Lightning's objects, for the length of one run. No class is changed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Shadows:
    """Instance attributes that hide methods, until `restore` takes them away."""

    def __init__(self) -> None:
        self._hidden: list[tuple[object, str, Any]] = []

    def replace(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self._hidden.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = function

    def around(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        """Call `function(method, *arguments)` in the place of the method."""
        self.replace(owner, name, functools.partial(function, getattr(owner, name)))

    def before(self, owner: object, name: str, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function(*arguments)`, and then the method."""
        self.around(owner, name, functools.partial(_call_first, functools.partial(function, *arguments)))

    def after(self, owner: object, name: str, function: Callable[..., None], *arguments: Any) -> None:
        """Call the method, and then `function(*arguments)` unless it raised."""
        self.around(owner, name, functools.partial(_call_last, functools.partial(function, *arguments)))

    def restore(self) -> None:
        while self._hidden:
            owner, name, earlier = self._hidden.pop()
            del vars(owner)[name]
            if earlier is not None:
                vars(owner)[name] = earlier


def _call_first(first: Callable[[], None], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first()
    return method(*args, **kwargs)


def _call_last(last: Callable[[], None], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    last()
    return result
