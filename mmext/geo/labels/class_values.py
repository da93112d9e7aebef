"""Which value of a label raster, or which name of a polygon, is which class."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from .label_file import class_name
from .label_source import OTHER, Classes, spelling

BACKGROUND = 'background'
NO_CLASS = 255  # In a map or a mask. It is also mmseg's ignore_index.
MAX_CLASSES = NO_CLASS
_COLOUR = 1 << 40  # Added to a colour's 24 bits, so that it equals no value of one band.


def colour_values(pixels: np.ndarray) -> np.ndarray:
    """One number for each R, G, B. A grey is its level, as if the mask had been saved as grey."""
    red, green, blue = np.moveaxis(pixels.astype(np.int64), -1, 0)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, _COLOUR | red << 16 | green << 8 | blue)


def as_written(value: float) -> int | str:
    """A value as a config has it: a whole number, or a colour as '#rrggbb'."""
    return f'#{int(value) - _COLOUR:06x}' if 0 <= value - _COLOUR < 1 << 24 else int(value)


def _parsed(value: object, option: str) -> int:
    if isinstance(value, str) and re.fullmatch('#[0-9a-fA-F]{6}', value):
        return int(colour_values(np.frombuffer(bytes.fromhex(value[1:]), np.uint8)))
    if isinstance(value, Real | str) and re.fullmatch(r'-?\d+', text := class_name(value)):
        return int(text)
    raise ValueError(
        f"{option} has {value!r}, but a label raster's values are whole numbers, or colours such "
        "as '#ff0000'"
    )


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values, and for each run of equal pixels its place among them and its length.

    Labels come in patches, so this is many times faster than sorting or looking up the pixels.
    """
    flat = values.ravel()
    is_start = np.ones(len(flat), bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:])
    starts = np.flatnonzero(is_start)
    distinct, places = np.unique(flat[starts], return_inverse=True)
    return distinct, places, np.diff(starts, append=len(flat))


def background_of(classes: Sequence[str | int]) -> int | None:
    spellings = [spelling(str(name)) for name in classes]
    return spellings.index(BACKGROUND) if BACKGROUND in spellings else None


def check_class_count(classes: Sequence[str | int]) -> None:
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f'classes has {len(classes)} names, past the limit of {MAX_CLASSES} for masks: merge '
            'some with class_map'
        )
    if len(classes) < 2:
        raise ValueError(
            f'classes={tuple(classes)} gives masks nothing to tell apart: name at least two, as in '
            f"classes=('{BACKGROUND}', '{classes[0] if len(classes) else 'building'}')"
        )


@dataclass(frozen=True)
class ClassValues:
    """Takes a raster's values to class numbers. Without ``classes``, a value is its own number."""

    classes: tuple[str, ...]
    numbers: Mapping[int, int]
    ignored: int

    @classmethod
    def checked(
        cls,
        classes: Sequence[str | int],
        values: Sequence[int | str] | None,
        class_map: Mapping | None,
        ignored: int = NO_CLASS,
    ) -> 'ClassValues':
        targets = {_parsed(key, 'class_map'): to for key, to in (class_map or {}).items()}
        if not len(classes) and values is None:
            own = {
                value: ignored if to is None else _parsed(to, 'class_map, without classes,')
                for value, to in targets.items()
            }
            return cls((), own, ignored)
        check_class_count(classes)
        named = Classes(classes, targets)
        mapped = {value: named.number(str(value)) for value in targets}
        if values is None:
            # Where class_map gives every class a value, no other value may pass for a class.
            is_complete = set(mapped.values()) >= set(range(len(classes)))
            listed = [] if is_complete else list(range(len(classes)))
        else:
            listed = [_parsed(value, 'values') for value in np.array(values, object, ndmin=1)]
            if not len(listed) == len(set(listed)) == len(classes):
                raise ValueError(
                    f'values={values!r} must give another value to each of the {len(classes)} '
                    'classes: class_map can add further values to a class'
                )
        numbers = {value: number for number, value in enumerate(listed)}
        numbers |= {value: ignored if to == OTHER else to for value, to in mapped.items()}
        return cls(tuple(named.names), numbers, ignored)

    def check(self, found: Iterable[float], file: str) -> None:
        """Raises if one of the values that were ``found`` in ``file`` is no class."""
        if fractions := [value for value in found if not float(value).is_integer()]:
            raise ValueError(not_classes(file, f'the value {fractions[0]:g}'))
        unknown = [as_written(value) for value in found if value not in self.numbers]
        if not self.classes:
            if colours := [value for value in unknown if isinstance(value, str)]:
                raise ValueError(
                    f'{file} has colours such as {colours[0]} in place of numbers: give classes, '
                    f"and the colour of each as in values=('#000000', '{colours[0]}')"
                )
        elif unknown:
            known = [as_written(value) for value in self.numbers]
            raise ValueError(
                f'{file} has the values {unknown[:20]}, which are no class: those of classes='
                f'{self.classes} are {known}. Give each class its value in `values`, or add to '
                f'class_map {{{unknown[0]!r}: {self.classes[-1]!r}}} to count a value as that '
                f'class, or {{{unknown[0]!r}: None}} to ignore its pixels.'
            )

    def check_nodata(self, nodata: float | None, file: str) -> None:
        """Raises if a class could never be seen in ``file``."""
        number = self.numbers.get(nodata, self.ignored)  # type: ignore[call-overload]
        is_only_value = list(self.numbers.values()).count(number) == 1
        if self.classes and number != self.ignored and is_only_value:
            raise ValueError(
                f'{file} has {nodata:g} as its nodata, which is ignored, and that is the value of '
                f'the class {self.classes[number]!r}. If it is that class, {untagging(file)}. '
                'Otherwise give each class its value in `values`.'
            )

    def convert(self, values: np.ndarray, file: str, dtype: np.dtype) -> np.ndarray:
        """The class number of each value, as a flat array."""
        distinct, places, lengths = runs(values)
        self.check(found := distinct.tolist(), file)
        table = np.array([self.numbers.get(value, value) for value in found], dtype)
        return table[places].repeat(lengths)


def not_classes(file: str, evidence: str) -> str:
    return (
        f'{file} has {evidence}, so it holds measurements or a picture, and not classes: give a '
        f'raster of at most {MAX_CLASSES} whole numbers. If it was resampled, do that again with '
        'the nearest neighbour.'
    )


def untagging(file: str) -> str:
    opened = 'rasterio.open(sys.argv[1], "r+", IGNORE_COG_LAYOUT_BREAK="YES")'
    code = f'import sys, rasterio; r = {opened}; r.nodata = None; r.close()'
    return f'remove the tag with `python -c {shlex.quote(code)} {shlex.quote(file)}`'
