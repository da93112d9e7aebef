"""Decides which of the dataset's classes is meant by the name that a label has."""

import unicodedata
from collections.abc import Mapping, Sequence

from .label_file import class_name

OTHER = -1  # The number of a class that the dataset does not have.


def spelling(name: str) -> str:
    """The same for names that differ only in case, spacing, a full stop or how accents are encoded."""
    return ' '.join(unicodedata.normalize('NFKC', name).casefold().split()).rstrip('.')


class Classes:
    """``class_map`` takes a label's name to one of ``names``, or to None to leave the label out."""

    def __init__(self, names: Sequence[object], class_map: Mapping | None = None) -> None:
        self.names = list(map(str, names))
        self._exact = {name: number for number, name in enumerate(self.names)}
        self._spelt = {spelling(name): number for name, number in self._exact.items()}
        mapped = {}
        for name, target in (class_map or {}).items():
            number = OTHER if target is None else self.number(class_name(target))
            if number == OTHER and target is not None:
                raise ValueError(
                    f'class_map takes {name!r} to {target!r}, which is not among '
                    f'classes={self.names}: add it there, or write None to leave {name!r} out'
                )
            mapped[class_name(name)] = number
        self.mapped = list(mapped)
        self._exact |= mapped
        self._spelt |= {spelling(name): number for name, number in mapped.items()}

    def number(self, name: str) -> int:
        exact = self._exact.get(name)
        return self._spelt.get(spelling(name), OTHER) if exact is None else exact
