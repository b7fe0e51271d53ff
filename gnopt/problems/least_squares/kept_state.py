"""Protect the state that a function keeps between calls: a cache, a warm start, a buffer or a log.

A traced call would leave traced values in it, which are useless once the trace is over, or leave it half
updated if the trace is refused midway. A call outside the function's domain can leave NaN in a warm start.

The state is whatever can be reached from the function: its closure, its defaults, the globals that it names,
and the containers and objects in those. The modules of other installed packages are not searched.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import is_not
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from gnopt.autodiff.tracer import Tracer
from gnopt.backend import Array

# The search is breadth first, and state is near the function. What lies beyond this many objects is data.
_MOST_OBJECTS = 5000
_MOST_COPIED_BYTES = 1 << 23
_LIBRARIES = sys.stdlib_module_names | {"gnopt", "matplotlib", "numba", "numpy", "pandas", "scipy", "torch"}
# Their objects hold what a user assigns to them, as SimpleNamespace does.
_HOLDER_MODULES = {"_thread", "argparse", "collections", "functools", "types"}
_PLAIN_TYPES = {bool, bytes, complex, float, int, str, type(None), np.float64, np.int64}
_SEQUENCES = (list, deque)
# They refer to nothing but their contents.
_PLAIN_HOLDERS = {CellType, dict, list, np.ndarray}


class SavedState:
    """What a function's state refers to now, and with ``with_entries`` the numbers in its smaller arrays."""

    def __init__(self, function: Callable[..., Any], with_entries: bool = False) -> None:
        found = _reachable([function])
        self._references = [(owner, contents) for owner, contents in found if contents is not None]
        self._entries: list[tuple[Array, bytes]] = []
        room = _MOST_COPIED_BYTES if with_entries else 0
        for array, _ in found:
            is_numeric = type(array) is np.ndarray and array.dtype.kind in "fc"
            if is_numeric and array.flags.writeable and array.nbytes <= room:
                self._entries.append((array, array.tobytes()))
                room -= array.nbytes

    def has_changed(self) -> bool:
        if any(_differ(_contents(owner), old) for owner, old in self._references):
            return True
        return any(array.tobytes() != old for array, old in self._entries)

    def new_items(self) -> list[Any]:
        """Return what has been put into the state since it was saved."""
        found = []
        for owner, old in self._references:
            new = _contents(owner)
            if _differ(new, old):
                known = set(map(id, _items(old)))
                found += [item for item in _items(new) if id(item) not in known]
        return found

    def restore(self) -> None:
        for owner, old in self._references:
            if _differ(_contents(owner), old):
                _restore(owner, old)
        for array, old in self._entries:
            if array.tobytes() != old:
                array[...] = np.frombuffer(old, array.dtype).reshape(array.shape)


@contextmanager
def without_leaks(function: Callable[..., Any], saved: SavedState | None = None) -> Iterator[None]:
    """Put the function's state back after this block, if the block fails or leaves a traced value in it.

    ``saved`` is that state, if it is at hand.
    """
    saved = saved or SavedState(function)
    try:
        yield
    except BaseException:
        saved.restore()
        raise
    if any(isinstance(item, Tracer) for item, _ in _reachable(saved.new_items())):
        saved.restore()


class _Namespace:
    """Some of the variables of a module."""

    def __init__(self, variables: dict[str, Any], names: set[str]) -> None:
        self.variables = variables
        self.names = names


def _reachable(roots: list[Any]) -> list[tuple[Any, Any]]:
    """Return the objects that can be reached from the roots, each with its ``_contents``."""
    owners = list(roots)
    seen = set(map(id, roots))
    found = []
    for owner in owners:  # The list grows as it is read.
        contents = _contents(owner)
        found.append((owner, contents))
        if len(owners) >= _MOST_OBJECTS:
            continue
        for item in _parts(owner, contents):
            if type(item) not in _PLAIN_TYPES and id(item) not in seen:
                seen.add(id(item))
                owners.append(item)
    return found


def _parts(owner: Any, contents: Any) -> list[Any]:
    """Return the objects that ``owner`` refers to, and that may hold state."""
    if type(owner) in _PLAIN_HOLDERS:
        return _ends(_items(contents or []))
    if isinstance(owner, FunctionType):
        parts: list[Any] = [*(owner.__closure__ or ()), owner.__defaults__, owner.__kwdefaults__, vars(owner)]
        if not _is_library(owner.__globals__.get("__name__")):
            parts.append(_Namespace(owner.__globals__, _names(owner.__code__)))
        return parts
    if isinstance(owner, MethodType):
        return [owner.__self__, owner.__func__]
    if isinstance(owner, partial):
        return [owner.func, owner.args, owner.keywords]
    if isinstance(owner, staticmethod | classmethod):
        return [owner.__func__]
    if isinstance(owner, property):
        return [owner.fget, owner.fset]
    if isinstance(owner, tuple | list | deque):
        return _ends(list(owner))
    if isinstance(owner, Tracer | ModuleType):
        return []

    parts = _ends(_items(contents or []))
    if isinstance(owner, _Namespace):
        modules = [part for part in parts if isinstance(part, ModuleType) and _is_users_module(part, owner)]
        # A function that names a module also names the attributes of it that it uses.
        parts += [_Namespace(vars(module), owner.names - {_short_name(module)}) for module in modules]
    elif isinstance(owner, type):
        parts += owner.__bases__
    elif _is_users_object(owner):
        parts += [getattr(owner, "__dict__", None), type(owner)]
    elif type(owner).__module__ in _HOLDER_MODULES:
        parts.append(getattr(owner, "__dict__", None))
    return parts


def _contents(owner: Any) -> Any:
    """Return a shallow copy of what can be replaced in ``owner``: a list for a sequence, else a dict.

    It is None if nothing can ever be.
    """
    if type(owner) is FunctionType or type(owner) is tuple:
        return None
    if isinstance(owner, _SEQUENCES):
        return list(owner)
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, _Namespace):
        return {name: owner.variables[name] for name in owner.names if name in owner.variables}
    if isinstance(owner, CellType):
        return _attributes(owner, ["cell_contents"])
    if isinstance(owner, np.ndarray):
        holds_objects = owner.dtype.kind == "O" and owner.size <= _MOST_OBJECTS
        return dict(enumerate(owner.flat)) if holds_objects else None
    if isinstance(owner, type):
        return None if _is_library(owner.__module__) else dict(vars(owner))
    if _is_users_object(owner):
        return _attributes(owner, _slots(type(owner)))  # type: ignore[arg-type]
    return None


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]


def _items(contents: Any) -> list[Any]:
    return list(contents.values()) if isinstance(contents, dict) else contents


def _ends(items: list[Any]) -> list[Any]:
    """Leave out the middle of a long container, which is data or old results and would crowd out all else."""
    return items if len(items) <= 200 else items[:100] + items[-100:]


def _differ(new: Any, old: Any) -> bool:
    if len(new) != len(old):
        return True
    if isinstance(old, dict):
        return new.keys() != old.keys() or any(map(is_not, map(new.get, old), old.values()))
    return any(map(is_not, new, old))


def _restore(owner: Any, old: Any) -> None:
    if isinstance(owner, _SEQUENCES):
        owner.clear()
        owner.extend(old)
        return
    new = _contents(owner)
    target: Any = owner
    if isinstance(owner, _Namespace):
        target = owner.variables
    elif isinstance(owner, np.ndarray):
        target = owner.flat
    has_items = isinstance(target, dict | np.flatiter)
    for key in new.keys() - old.keys():
        if has_items:
            del target[key]
        else:
            delattr(target, key)
    for key, item in old.items():
        if key in new and new[key] is item:
            continue
        if has_items:
            target[key] = item
        else:
            setattr(target, key, item)


def _attributes(owner: Any, names: list[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        try:
            found[name] = getattr(owner, name)
        except (AttributeError, ValueError):  # A slot or a cell may be empty.
            continue
    return found


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> set[str]:
    """Return the globals and attributes that a function names, also in the functions nested in it."""
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)


def _short_name(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2]


def _is_users_module(module: ModuleType, importer: _Namespace) -> bool:
    """An installed package is a library, except to its own code. Searching one takes longer than a fit."""
    if _is_library(module.__name__):
        return False
    package = module.__name__.partition(".")[0]
    if package == str(importer.variables.get("__name__")).partition(".")[0]:
        return True
    return "site-packages" not in str(vars(module).get("__file__"))


def _is_users_object(owner: Any) -> bool:
    return not _is_library(type(owner).__module__)


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
