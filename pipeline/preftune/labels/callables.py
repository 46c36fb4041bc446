"""A fingerprint of a live Python callable: its code, and the values and helpers that the code names."""

import dis
import hashlib
import re
import sysconfig
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import partial
from inspect import getfile
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from preftune.digest import digest

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
MAX_DEPTH = 100
ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


def callable_digest(function: object) -> str:
    return digest(_Describer().describe(function))


class _Describer:
    """Turns values into plain data that holds no address, line number or docstring."""

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}  # the values too, so that no id is used again

    def describe(self, value: Any, depth: int = 0) -> object:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe(item, depth + 1) for item in value]
        if isinstance(value, Set):
            return sorted(digest(_Describer().describe(item)) for item in value)
        if id(value) in self.seen or depth > MAX_DEPTH:
            return "again"
        self.seen[id(value)] = value
        return self.describe(self._parts(value), depth + 1)

    def _parts(self, value: Any) -> object:
        match value:
            case list():
                return tuple(value)
            case Mapping():
                return tuple(value.items())
            case CodeType():
                steps = [step for step in dis.get_instructions(value) if step.opname != "NOP"]
                return tuple((s.opname, s.argval) for s in steps if s.opname != "EXTENDED_ARG")
            case FunctionType():
                return _function_parts(value)
            case MethodType():
                return value.__func__, value.__self__
            case partial():
                return value.func, value.args, value.keywords
            case property():
                return value.fget
            case re.Pattern():
                return value.pattern, value.flags
            case ModuleType() | type() if _is_library(value):
                return value.__name__
            case ModuleType() | type():
                members = vars(value).items()
                own = {name: part for name, part in members if callable(part) or not name.startswith("__")}
                return own, getattr(value, "__bases__", ())
        return _object_parts(value)


def _function_parts(function: FunctionType) -> object:
    if _is_library(function):
        return function.__module__, function.__qualname__, getattr(function, "__wrapped__", None)
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            cells.append(cell.cell_contents)
    named = {name: function.__globals__.get(name) for name in sorted(_global_names(function.__code__))}
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, named


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _object_parts(value: Any) -> object:
    kind = type(value)
    if hasattr(kind, "state_dict"):  # a model
        return kind, value.state_dict()
    if hasattr(kind, "tobytes") or hasattr(kind, "numpy"):  # an array or a tensor
        array = value.detach().cpu().float().numpy() if hasattr(kind, "detach") else value
        return hashlib.sha256(array.tobytes()).hexdigest()
    members = getattr(value, "__dict__", {})
    if not _is_library(kind):
        return kind, members, [getattr(value, slot, None) for slot in getattr(kind, "__slots__", ())]
    # A library's object is full of state that changes by itself. Only what it wraps is followed.
    wrapped = [getattr(value, name, None) for name in ("__wrapped__", "__self__")]
    return ADDRESS.sub("", repr(value)), wrapped, members.get("model")


def _is_library(value: Any) -> bool:
    if "__main__" in (getattr(value, "__module__", None), value.__name__):
        return False
    try:
        return getfile(value).startswith((*LIBRARIES, "<frozen"))
    except (TypeError, OSError):  # built in
        return True
