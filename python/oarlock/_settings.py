"""The Python values that a captured graph has baked in, so that a change to any captures it again.

They are the attributes of modules, such as `training` and a dropout's `p`, and the variables that
their code or the loss reads. The user's own objects and all containers are followed to any depth,
and the objects of installed libraries for a few levels. Of the user's classes and Python modules,
only what some code names is followed, since the rest is often a whole training script.
"""

import dis
import functools
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._lent import Lent

PLAIN = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype}
DEPTH = 4
# A larger array is likely a data set, and too slow to read at every step.
LARGEST_ARRAY = 16 << 20
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Those of a module's own attributes that say nothing of its forward pass, or are seen elsewhere.
MACHINERY = set(vars(nn.Module())) - {"training", "_forward_hooks", "_forward_pre_hooks"}
CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}


class Settings:
    """Two are equal if no value that they have looked at differs."""

    def __init__(self, module: nn.Module, function: Any, inputs: set[int]) -> None:
        """`inputs` has the ids of the tensors whose values the graph takes anew each time."""
        self.inputs = inputs
        self.values: list[Any] = [torch.get_default_dtype(), torch.is_autocast_enabled("cpu")]
        # It keeps them alive too, so that no other object gets their ids.
        self.seen: dict[int, Any] = {}
        # A queue, since a chain of objects may be longer than Python's limit on recursion.
        self.pending: deque[tuple[Any, int]] = deque([(function, DEPTH)])
        # What the code names so far, and the other entries of each class or Python module.
        self.names: set[str] = set()
        self.unnamed: dict[int, dict[str, Any]] = {}
        self.add_module(module, has_constants=False)
        while self.pending:
            self.add(*self.pending.popleft())
            if not self.pending:
                self.follow_named()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.values == other.values

    def follow(self, values: Iterable[Any], depth: int) -> None:
        self.pending.extend((it, depth) for it in values)

    def follow_named(self) -> None:
        for entries in self.unnamed.values():
            named = [it for it in entries if it in self.names or is_operator(it, entries[it])]
            self.values += named
            self.follow(map(entries.pop, named), DEPTH - 1)

    def add_namespaces(self, owners: Iterable[type | types.ModuleType]) -> None:
        for owner in owners:
            if id(owner) not in self.unnamed:
                self.unnamed[id(owner)] = dict(vars(owner))

    def add_class(self, kind: type) -> None:
        self.values.append(kind)
        self.add_namespaces(own_classes(kind))

    def add_module(self, module: nn.Module, has_constants: bool) -> None:
        parts = [it for it in module.modules() if id(it) not in self.seen]
        self.seen.update((id(it), it) for it in parts)
        for part in parts:
            self.add_class(type(part))
            attributes = {name: it for name, it in vars(part).items() if name not in MACHINERY}
            self.follow([type(part).forward, attributes], DEPTH - 1)
            if has_constants:
                self.follow([*part._parameters.values(), *part._buffers.values()], 0)

    def add(self, value: Any, depth: int) -> None:
        if type(value) in PLAIN:
            self.values.append(repr(value) if type(value) in (float, bool) else value)
        elif isinstance(value, Tensor):
            if id(value) not in self.inputs and not isinstance(value, Lent):
                self.seen[id(value)] = value
                self.values.append((id(value), 0 if value.is_inference() else value._version))
        elif id(value) in self.seen:
            return
        elif isinstance(value, list | tuple | set | frozenset | deque | dict):
            self.add_container(value, depth)
        elif not is_library(value):
            self.add_object(value, depth)
        elif depth > 0:
            self.add_object(value, depth - 1)

    def add_container(self, container: Any, depth: int) -> None:
        for view in [container, container.values()] if isinstance(container, dict) else [container]:
            items = list(view)
            kinds = list(map(type, items))
            if PLAIN.issuperset(kinds):
                self.values += [kinds, items]
            else:
                self.values.append(len(items))
                self.seen[id(container)] = container
                self.follow(items, depth)
        kind: type = type(container)
        if own_classes(kind):
            self.add_object(container, depth)

    def add_object(self, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module):
            return self.add_module(value, has_constants=True)
        self.seen[id(value)] = value
        parts: list[Any] = []
        if isinstance(value, types.FunctionType):
            self.values.append(value.__code__)
            self.names |= names_of(value.__code__)
            parts = [
                value.__defaults__,
                value.__kwdefaults__,
                *map(content, value.__closure__ or ()),
            ]
            if not is_library(value):
                parts += [value.__globals__.get(it) for it in globals_of(value.__code__)]
        elif isinstance(value, types.MethodType):
            parts = [value.__func__, value.__self__]
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, property):
            parts = [value.fget]
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, slice):
            parts = [value.start, value.stop, value.step]
        elif isinstance(value, type):
            self.add_class(value)
            if own_classes(value) and not issubclass(value, nn.Module):
                parts = [getattr(value, it, None) for it in sorted(CONSTRUCTORS)]
        elif isinstance(value, types.ModuleType):
            self.values.append(id(value))
            self.add_namespaces([value] if is_own_module(value) else [])
        elif isinstance(value, types.BuiltinFunctionType):
            self.values.append(id(value))
        elif isinstance(value, np.ndarray) and value.nbytes <= LARGEST_ARRAY:
            self.values.append((value.dtype.str, value.shape, zlib.crc32(value.tobytes())))
        elif hasattr(type(value), "__float__"):
            self.values.append(repr(value))
        elif not type(value).__module__.startswith(("oarlock", "torch.optim", "logging")):
            self.add_class(type(value))
            parts = [getattr(value, it, None) for it in ["__dict__", *slots_of(type(value))]]
        self.follow(parts, depth)


@contextmanager
def assignments(module: nn.Module) -> Iterator[list[tuple[nn.Module, str, Any]]]:
    """Lists the plain attributes that are set meanwhile, such as a count of calls.

    A module that sets other attributes too is left out, since its numbers describe those: they are
    a cache, which a graph computes anew.
    """
    before, found = [(it, dict(vars(it))) for it in module.modules()], list[Any]()
    yield found
    for part, old in before:
        changed = {k: it for k, it in vars(part).items() if k not in old or old[k] is not it}
        if all(type(it) in PLAIN for it in changed.values()):
            found += [(part, name, value) for name, value in changed.items()]


def is_library(value: Any) -> bool:
    """Whether a function, or the class of another object, comes from an installed package."""
    if isinstance(value, types.FunctionType):
        return is_installed(value.__code__.co_filename)
    return is_installed(getattr(sys.modules.get(type(value).__module__), "__file__", None) or "")


def is_installed(file: str) -> bool:
    return "-packages/" in file or file.startswith(STANDARD_LIBRARY)


def is_own_module(module: types.ModuleType) -> bool:
    """A module that is built in or compiled may have no file, but neither has a notebook."""
    package = module.__name__.partition(".")[0]
    file = vars(module).get("__file__") or getattr(sys.modules.get(package), "__file__", None)
    return package not in (*sys.builtin_module_names, "oarlock") and not is_installed(file or "")


@functools.lru_cache(maxsize=1024)
def own_classes(kind: type) -> list[type]:
    """Those of a class and its bases that the user wrote."""
    homes = [(it, sys.modules.get(it.__module__)) for it in kind.__mro__]
    return [it for it, home in homes if home is None or is_own_module(home)]


def slots_of(kind: type) -> list[str]:
    entries = [entry for it in own_classes(kind) for entry in vars(it).items()]
    return [name for name, it in entries if isinstance(it, types.MemberDescriptorType)]


def is_operator(name: str, value: Any) -> bool:
    """Whether Python calls it for code that does not name it, as it does `__call__`."""
    is_special = name.startswith("__") and name.endswith("__") and name not in CONSTRUCTORS
    return is_special and isinstance(value, types.FunctionType)


def content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.lru_cache(maxsize=256)
def globals_of(code: types.CodeType) -> list[str]:
    own = [it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL"]
    inner = [it for it in code.co_consts if isinstance(it, types.CodeType)]
    return own + [name for it in inner for name in globals_of(it)]


@functools.lru_cache(maxsize=256)
def names_of(code: types.CodeType) -> frozenset[str]:
    """Its strings count too, for `getattr`."""
    strings = [it for it in code.co_consts if isinstance(it, str)]
    inner = [names_of(it) for it in code.co_consts if isinstance(it, types.CodeType)]
    return frozenset(code.co_names).union(strings, *inner)
