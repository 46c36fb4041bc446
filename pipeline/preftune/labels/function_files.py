"""What a function named as `module:name` is made of, read from its files without running them."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.labels.callables import callable_digest

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def split_reference(reference: str) -> tuple[Path, str]:
    """A run's config puts the folder of the user's module in front of its name."""
    module, _, name = reference.rpartition(":")
    if not module or not name.isidentifier():
        raise PreftuneError(f"a function is written module:name, not {reference!r}")
    return Path(module), name


def function_digest(reference: str) -> str | None:
    """Of the code that the function can reach. Comments, docstrings, layout and unused definitions
    do not count. None if its module is not there."""
    place, name = split_reference(reference)
    if place.name == "__main__":
        function = getattr(sys.modules["__main__"], name, None)
        return callable_digest(function) if function else None
    trees = list(own_modules(place).values()) if place.is_absolute() else _installed(place.name)
    statements = [statement for tree in trees for statement in _without_docstrings(tree).body]
    unused = [s for s in statements if isinstance(s, DEFINITIONS) and not s.decorator_list]
    names = {name}.union(*(_names(statement) for statement in statements if statement not in unused))
    while reached := [definition for definition in unused if definition.name in names]:
        unused = [definition for definition in unused if definition not in reached]
        names = names.union(*map(_names, reached))
    return digest(name, [ast.unparse(s) for s in statements if s not in unused]) if trees else None


def own_modules(place: Path) -> dict[str, ast.Module]:
    """The module at `place`, and all that it imports from the same folder, by name."""
    found: dict[str, ast.Module] = {}
    waiting = [place.name]
    for name in waiting:
        stem = place.parent.joinpath(*name.split("."))
        file = next(filter(Path.is_file, [stem / "__init__.py", stem.parent / f"{stem.name}.py"]), None)
        if name and file and name not in found:
            found[name], parent = _parse(file), name.rpartition(".")[0]
            waiting += [parent, *_imported(found[name], name if file.stem == "__init__" else parent)]
    return found


def _installed(module: str) -> list[ast.Module]:
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(module)) and spec.origin and spec.origin.endswith(".py"):
            return [_parse(Path(spec.origin))]
    return []


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, RecursionError) as error:
        raise PreftuneError(f"{file} is not valid Python: {error}") from None


def _imported(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside any package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from [base, *(f"{base}.{alias.name}" for alias in node.names)]


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _names(statement: ast.stmt) -> set[str]:
    """Every name, attribute and text in it: any of them may lead to a definition."""
    fields = (value for node in ast.walk(statement) for _, value in ast.iter_fields(node))
    return {value for value in fields if isinstance(value, str)}
