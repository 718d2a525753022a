"""Finds the objects that a function can reach, and makes a copy of the function in which some of them are replaced.

The copy shares all that leads to no replaced object. The original is left alone, because other threads may be using
it. Only classes and modules, which cannot be copied, are changed in place for as long as the copy is in use.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dis
import functools
import gc
import logging
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mpc_approx import _compat

# What their code holds is published with it. Their instances, such as a model, may still hold a user's arrays.
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    "flax", "jax", "jaxlib", "mpc_approx", "numpy", "optax", "scipy", "secretflow", "spu", "torch", "transformers",
}  # fmt: skip
_ATOMS = (str, bytes, int, float, complex, type(None), logging.Logger)
_CACHED_FUNCTION = type(functools.cache(len))
_HEAP_TYPE = 1 << 9  # CPython's flag for a class that was made at run time.
# The fields of the objects that bind a function, in the order in which their constructors take them.
_BINDERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}


class Sealed:
    """A base for classes that look after the arrays that they hold. The search does not enter their instances."""


class Slot(NamedTuple):
    """A place in an object that holds another."""

    # "item", "attribute" and "field" hold data. "variable", "global", "default", "member" and "part" belong to code.
    kind: str
    key: Any


class Reference(NamedTuple):
    holder: int  # The `id` of the object that has the slot.
    slot: Slot
    value: Any

    @property
    def is_data(self) -> bool:
        return self.slot.kind in ("item", "attribute", "field")


class Closure:
    """Everything that a function can reach through its variables, the globals that it names, and their contents.

    Args:
      function: any callable, or another object to start from.
      is_leaf: says which objects not to enter.

    Attributes:
      objects: by `id`, nearest first. Numbers and strings are left out.
      references: by the `id` of their holder.
    """

    def __init__(self, function: Any, is_leaf: Callable[[Any], bool]) -> None:
        self.function = function
        self.objects: dict[int, Any] = {id(function): function}
        self.references: dict[int, list[Reference]] = {}
        self._referrers: dict[int, list[Reference]] = collections.defaultdict(list)
        self._names_in_code: set[str] = set()

        waiting = collections.deque([function])
        while waiting:
            holder = waiting.popleft()
            if not (is_leaf(holder) or isinstance(holder, Sealed)):
                waiting += self._enter(holder)
            if not waiting:  # Of a module, only what some code names is followed, and more code may be known by now.
                for module in [each for each in self.objects.values() if type(each) is types.ModuleType]:
                    waiting += self._enter(module)

    def _enter(self, holder: Any) -> list[Any]:
        """Notes what an object holds, and returns those of its contents that are new."""
        if type(holder) is types.FunctionType and not _is_library(holder.__globals__.get("__name__")):
            self._names_in_code |= _names(holder.__code__).all
        references, new = self.references.setdefault(id(holder), []), []
        known = {reference.slot for reference in references}
        for slot, value in _contents(holder, self._names_in_code):
            if slot in known or issubclass(type(value), str | bytes | int):
                continue
            references.append(Reference(id(holder), slot, value))
            if not issubclass(type(value), _ATOMS):
                self._referrers[id(value)].append(references[-1])
                if id(value) not in self.objects:
                    self.objects[id(value)] = value
                    new.append(value)
        return new

    def references_to(self, value: Any) -> list[Reference]:
        return self._referrers[id(value)]

    def name(self, reference: Reference) -> str:
        """The shortest way to a slot as its author would write it, such as `model.params['dense']`."""
        kind, key = reference.slot
        if kind in ("variable", "global"):
            return str(key)
        is_root = reference.holder == id(self.function)
        holder = "function" if is_root else self.name(self._referrers[reference.holder][0])
        return f"{holder}[{key!r}]" if kind == "item" else f"{holder}.{key}"

    def holders(self, references: Iterable[Reference], through: Callable[[Reference], bool]) -> set[int]:
        """The `id` of each object that leads to one of these slots, through references of the chosen kind."""
        found: set[int] = set()
        waiting = list(references)
        while waiting:
            reference = waiting.pop()
            if through(reference) and reference.holder not in found:
                found.add(reference.holder)
                waiting += self._referrers[reference.holder]
        return found

    def data_in(self, holders: Iterable[int]) -> set[int]:
        """The `id` of each object that these hold as data, at any depth."""
        found: set[int] = set()
        waiting = list(holders)
        while waiting:
            for reference in self.references.get(waiting.pop(), ()):
                if reference.is_data and id(reference.value) not in found:
                    found.add(id(reference.value))
                    waiting.append(id(reference.value))
        return found

    @contextlib.contextmanager
    def replaced(self, replacements: Collection[tuple[Reference, Any]]) -> Iterator[Callable[..., Any]]:
        """The function with other values in some slots. A slot that Python gives no way to set keeps its value."""
        given = {(reference.holder, reference.slot): value for reference, value in replacements}
        changed = self.holders((reference for reference, _ in replacements), through=lambda _: True)
        changes = {
            holder: [
                each for each in self.references[holder] if (holder, each.slot) in given or id(each.value) in changed
            ]
            for holder in changed
        }

        # Mutable objects are copied first and filled afterwards, since they may refer to one another.
        mutable = [holder for holder in changed if not _is_immutable(self.objects[holder])]
        new = {
            holder: _shallow_copy(self.objects[holder], [each.slot for each in changes[holder]]) for holder in mutable
        }

        def new_value(reference: Reference) -> Any:
            place = reference.holder, reference.slot
            return given[place] if place in given else new_object(reference.value)

        def new_object(old: Any) -> Any:
            if id(old) in changed and id(old) not in new:
                if type(old) is _CACHED_FUNCTION:
                    new[id(old)] = new_cached_function(old)
                else:
                    new[id(old)] = _rebuilt(old, {each.slot: new_value(each) for each in changes[id(old)]})
            return new.get(id(old), old)

        def new_cached_function(old: Any) -> Any:
            if id(old.__wrapped__) in changed:
                return new_object(old.__wrapped__)

            def with_new_result(*args: Any, **kwargs: Any) -> Any:
                result = old(*args, **kwargs)
                references = self._referrers.get(id(result))
                return new_value(references[0]) if references else result

            return with_new_result

        with contextlib.ExitStack() as undo:
            for holder in mutable:
                for reference in changes[holder]:
                    _put(new[holder], reference.slot, new_value(reference))
                    if new[holder] is self.objects[holder]:
                        undo.callback(_put, new[holder], reference.slot, reference.value)
            yield new_object(self.function)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class _Names(NamedTuple):
    all: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> _Names:
    """The names that a function uses, and the functions defined inside it."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    steps = list(dis.get_instructions(code))
    read = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    return _Names(
        frozenset(code.co_names).union(*(each.all for each in inner)),
        tuple(dict.fromkeys(read + [name for each in inner for name in each.globals])),
        tuple(dict.fromkeys(imported + [name for each in inner for name in each.imports])),
    )


def _contents(holder: Any, names_in_code: Collection[str]) -> Iterator[tuple[Slot, Any]]:
    """What an object holds. Goes by its true type, and runs none of its code."""
    kind = type(holder)
    if kind is types.FunctionType:
        yield from _function_contents(holder)
    elif issubclass(kind, types.ModuleType):
        members = {} if _is_library(holder.__name__) else dict(vars(holder))
        yield from ((Slot("member", name), value) for name, value in members.items() if name in names_in_code)
    elif issubclass(kind, type):
        if not _is_library(holder.__module__):
            yield from ((Slot("member", name), value) for name, value in list(vars(holder).items()))
            yield from ((Slot("part", place), base) for place, base in enumerate(holder.__bases__))
    elif kind in _BINDERS:
        yield from ((Slot("part", name), getattr(holder, name)) for name in _BINDERS[kind])
    elif issubclass(kind, functools.partial):
        yield from ((Slot("part", name), getattr(holder, name)) for name in ("func", "args", "keywords"))
    elif kind is _compat.JittedFunction:
        yield from ((Slot("part", name), value) for name, value in _compat.jitted_parts(holder).items())
    elif kind in (_CACHED_FUNCTION, types.MappingProxyType):
        yield from ((Slot("part", place), value) for place, value in enumerate(gc.get_referents(holder)))
    else:
        yield from _instance_contents(holder)


def _function_contents(function: types.FunctionType) -> Iterator[tuple[Slot, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield Slot("variable", name), cell.cell_contents
    yield from ((Slot("default", name), getattr(function, name)) for name in ("__defaults__", "__kwdefaults__"))
    yield from ((Slot("member", name), value) for name, value in list(vars(function).items()))
    if not _is_library(function.__globals__.get("__name__")):
        names, namespace = _names(function.__code__), function.__globals__
        yield from ((Slot("global", name), namespace[name]) for name in names.globals if name in namespace)
        yield from ((Slot("part", name), sys.modules[name]) for name in names.imports if name in sys.modules)


def _instance_contents(holder: Any) -> Iterator[tuple[Slot, Any]]:
    kind = type(holder)
    if issubclass(kind, dict):
        yield from ((Slot("item", key), value) for key, value in list(dict.items(holder)))
    elif issubclass(kind, list | tuple | collections.deque):
        yield from ((Slot("item", place), value) for place, value in enumerate(list(holder)))
    yield from ((Slot("attribute", name), value) for name, value in list(_attributes(holder).items()))
    for field in _fields(kind):
        with contextlib.suppress(AttributeError):  # The field has no value yet.
            yield Slot("field", field.__name__), field.__get__(holder)
    if not _is_library(kind.__module__):
        yield Slot("part", "__class__"), kind
    if any(not base.__flags__ & _HEAP_TYPE and not _is_library(base.__module__) for base in kind.__mro__):
        # A class that is written in C, as inside a pandas table, shows its contents only to the garbage collector.
        yield from ((Slot("part", place), value) for place, value in enumerate(gc.get_referents(holder)))


def _attributes(holder: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return {}


def _fields(kind: type) -> list[types.MemberDescriptorType]:
    """What a class declares in `__slots__`."""
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _is_immutable(holder: Any) -> bool:
    kinds = tuple, functools.partial, types.MappingProxyType, _CACHED_FUNCTION, _compat.JittedFunction
    return type(holder) in _BINDERS or issubclass(type(holder), kinds)


def _rebuilt(old: Any, changes: Mapping[Slot, Any]) -> Any:
    """An immutable object like `old`, with other values in some slots."""
    kind, values = type(old), {**dict(_contents(old, ())), **changes}
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [value for slot, value in values.items() if slot.kind == "item"])
    parts = {slot.key: value for slot, value in values.items()}
    if issubclass(kind, functools.partial):
        # The constructor would copy the keywords, whose new dictionary may not be filled yet.
        new = kind(parts["func"])
        new.__setstate__((parts["func"], parts["args"], parts["keywords"], dict(vars(old))))  # type: ignore[attr-defined]
        return new
    if kind is _compat.JittedFunction:
        return _compat.jitted_with_parts(old, parts)
    return kind(*parts.values())


def _shallow_copy(old: Any, changing: Collection[Slot]) -> Any:
    """An object in which these slots can be set without harm to `old`, or else `old` itself."""
    kind = type(old)
    if kind is types.FunctionType:
        return _function_copy(old, changing)
    if issubclass(kind, dict | list | collections.deque | types.SimpleNamespace):
        return copy.copy(old)
    if hasattr(kind, "__del__"):  # A copy would free what the original still needs.
        return old
    try:
        new = object.__new__(kind)
    except TypeError:  # A class, a module, or another object that is written in C.
        return old
    _attributes(new).update(_attributes(old))
    for field in _fields(kind):
        with contextlib.suppress(AttributeError):
            field.__set__(new, field.__get__(old))
    return new


def _function_copy(old: types.FunctionType, changing: Collection[Slot]) -> types.FunctionType:
    cells = zip(old.__code__.co_freevars, old.__closure__ or (), strict=True)
    closure = tuple(types.CellType() if Slot("variable", name) in changing else cell for name, cell in cells)
    namespace = dict(old.__globals__) if any(slot.kind == "global" for slot in changing) else old.__globals__
    new = types.FunctionType(old.__code__, namespace, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__, new.__qualname__, new.__module__ = old.__kwdefaults__, old.__qualname__, old.__module__
    vars(new).update(vars(old))
    return new


def _put(holder: Any, slot: Slot, value: Any) -> None:
    if slot.kind == "item":
        (dict if isinstance(holder, dict) else type(holder)).__setitem__(holder, slot.key, value)
    elif slot.kind == "attribute":
        _attributes(holder)[slot.key] = value
    elif slot.kind == "field":
        object.__setattr__(holder, slot.key, value)
    elif slot.kind == "variable":
        holder.__closure__[holder.__code__.co_freevars.index(slot.key)].cell_contents = value
    elif slot.kind == "global":
        holder.__globals__[slot.key] = value
    elif slot.kind in ("default", "member"):
        setattr(holder, slot.key, value)
