"""Digests that are the same in every process for the same options, and for the same code."""

import os
import pickle
import sys
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path

import numpy as np

from mmext.core.errors import CannotShare, error_line


def options_digest(kind: type, options: Mapping[str, object]) -> str:
    # Relative paths start from the working folder.
    facts = [kind.__module__, kind.__qualname__, os.getcwd(), options]
    return blake2b(_spelt(facts).encode(errors='backslashreplace'), digest_size=12).hexdigest()


def _spelt(value: object) -> str:
    """Unlike a pickle, this depends neither on a set's order nor on which equal objects are one."""
    if isinstance(value, str):  # A SignedUrl's own repr leaves its query out.
        return str.__repr__(value)
    if isinstance(value, bytes | int | float | Path | None):
        return repr(value)
    if isinstance(value, Mapping):
        parts = [f'{_spelt(key)}: {_spelt(item)}' for key, item in value.items()]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(_spelt, value))
    elif isinstance(value, list | tuple):
        parts = list(map(_spelt, value))
    else:
        try:
            parts = [blake2b(pickle.dumps(value)).hexdigest()]
        except Exception as error:
            raise CannotShare(
                f'an option cannot be pickled, or a global variable ({error_line(error)})'
            ) from error
    return f'{type(value).__name__}({", ".join(parts)})'


def code_digest(kind: type) -> bytes:
    """Of the modules of a class and its bases, of mmext, and of what decides a pickle's form."""
    modules = (sys.modules.get(base.__module__) for base in kind.__mro__)
    files = [Path(name) for module in modules if (name := getattr(module, '__file__', None))]
    files += sorted(Path(__file__).parents[2].rglob('*.py'))
    digest = blake2b(f'{sys.version_info[:2]} {np.__version__}'.encode(), digest_size=16)
    for file in filter(Path.is_file, files):
        digest.update(file.read_bytes())
    return digest.digest()
