"""Tells whether another package's code is still that which mmext has a faster twin of.

Many users edit their clone of mmdet, and a later release may change a formula. A twin would then
train another model than theirs, so it stands in only for code with a known fingerprint.
"""

import ast
import inspect
import pkgutil
from collections.abc import Iterator
from functools import cache
from hashlib import blake2b
from textwrap import dedent
from types import CodeType
from typing import NamedTuple

_WRAPPING_PACKAGES = 'torch', 'mmext'  # Their decorators and patches leave a result as it is.


class Sources(NamedTuple):
    paths: tuple[str, ...]  # Of functions, methods and whole classes.
    known: tuple[str, ...]  # Their fingerprints in the releases that the tests compare with.

    def fingerprint(self) -> str:
        digest = blake2b(digest_size=6)
        for path in self.paths:
            for code in _codes(pkgutil.resolve_name(path)):
                digest.update(_outline(code))
        return digest.hexdigest()

    def are_known(self) -> bool:
        try:
            return self.fingerprint() in self.known
        except (ImportError, AttributeError, OSError, SyntaxError):  # Moved, or without a source.
            return False


def _codes(thing: object) -> Iterator[CodeType]:
    if isinstance(thing, type):
        for _, member in sorted(vars(thing).items()):
            if inspect.isroutine(member):
                yield from _codes(getattr(member, '__func__', member))
        return
    while thing is not None:
        if thing.__globals__['__name__'].partition('.')[0] not in _WRAPPING_PACKAGES:  # type: ignore[attr-defined]
            yield thing.__code__  # type: ignore[attr-defined]
        thing = getattr(thing, '__wrapped__', None)


@cache
def _outline(code: CodeType) -> bytes:
    """Without layout, comments, docstrings and annotations. ``ast.dump`` differs between Pythons."""

    def words(node: object) -> Iterator[str]:
        if isinstance(node, list):
            for part in node:
                yield from words(part)
        elif not isinstance(node, ast.AST):
            yield repr(node)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            yield f'{type(node).__name__}('
            for name, value in ast.iter_fields(node):
                if name not in ('annotation', 'returns'):
                    yield from words(value)
            yield ')'

    return ' '.join(words(ast.parse(dedent(inspect.getsource(code))))).encode()
