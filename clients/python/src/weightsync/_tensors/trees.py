"""Dicts that hold dicts, lists and tuples, and the JAX arrays that such trees are made for."""

import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from .._errors import BadTensorError, quote
from .change import Array


def is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def from_jax(name: str, array: Any) -> Array:
    """Read-only, and on the CPU no copy."""
    try:
        return np.asarray(array)
    except (RuntimeError, TypeError) as error:
        raise BadTensorError(f"The JAX array {quote(name)} cannot be read in this process: {error}") from error


def _is_branch(key: object, value: object) -> bool:
    return isinstance(value, Mapping | list | tuple) and not str(key).endswith("_extra_state")


def _paths(branch: Any, above: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if len(above) > 100:
        raise BadTensorError(f"{quote(above[0])} is nested over 100 deep. Give a tree that does not hold itself.")
    keyed = branch._asdict() if hasattr(branch, "_fields") else branch
    for key, value in keyed.items() if isinstance(keyed, Mapping) else enumerate(keyed):
        yield from _paths(value, (*above, key)) if _is_branch(key, value) else [(*above, key)]


def _child(branch: Any, key: Any) -> Any:
    return getattr(branch, key) if hasattr(branch, "_fields") else getitem(branch, key)


class Leaves(Mapping[str, Any]):
    """A tree's leaves as they are now, each named by its keys with dots between."""

    def __init__(self, tree: Mapping[Any, Any]) -> None:
        self._tree = tree
        self._paths: dict[str, tuple[Any, ...]] = {}
        for path in _paths(tree, ()):
            if wrong := [key for key in path if not isinstance(key, str | int)]:
                raise BadTensorError(f"{quote(wrong[0])} cannot name a tensor. Use text or whole numbers as keys.")
            if self._paths.setdefault(name := ".".join(map(str, path)), path) != path:
                raise BadTensorError(f"Two tensors are named {quote(name)}. Rename a key that has a dot in it.")

    def __getitem__(self, name: str) -> Any:
        try:
            return reduce(_child, self._paths[name], self._tree)
        except (IndexError, TypeError, AttributeError):
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def place_of(self, name: str) -> tuple[Any, Any]:
        """The branch that holds a leaf, and its key there."""
        *above, key = self._paths[name]
        return reduce(_child, above, self._tree), key


def flat(tree: Mapping[Any, Any]) -> Mapping[str, Any]:
    return Leaves(tree) if any(_is_branch(*each) for each in tree.items()) else tree


class Shadow(dict[str, Any]):
    """JAX arrays cannot be written. So copies in NumPy are, and new arrays of those replace the tree's."""

    def __init__(self, tree: Mapping[Any, Any]) -> None:
        self._leaves = Leaves(tree)
        self._shardings = {name: leaf.sharding for name, leaf in self._leaves.items() if is_jax(leaf)}
        for name in self._shardings:
            if not isinstance(branch := self._leaves.place_of(name)[0], MutableMapping | list):
                raise BadTensorError(
                    f"The JAX array {quote(name)} is in a {type(branch).__name__}, where it cannot be replaced. "
                    "Give dicts and lists, as from unfreeze()."
                )
        super().__init__(self._leaves, **{name: from_jax(name, self._leaves[name]).copy() for name in self._shardings})

    def install(self, names: Iterable[str]) -> None:
        jax = sys.modules["jax"]
        for name in self._shardings.keys() & names:
            branch, key = self._leaves.place_of(name)
            # On the CPU, JAX may keep the memory that it is given. One that was not committed to its device stays so.
            sharding = self._shardings[name] if getattr(branch[key], "committed", True) else None
            branch[key] = jax.block_until_ready(jax.device_put(self[name].copy(), sharding))


def writable(weights: Any) -> Any:
    return Shadow(weights) if isinstance(weights, Mapping) and any(map(is_jax, flat(weights).values())) else weights
