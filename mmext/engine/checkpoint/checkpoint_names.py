"""Tells the files that training has written from a user's own, by their names."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mmengine.hooks import CheckpointHook

STEP_NAME = 'step_{}.pth'  # Of the checkpoints that the runner writes itself.
_USUAL = {'epoch_{}.pth': True, 'iter_{}.pth': False, STEP_NAME: False}


class Name(NamedTuple):
    series: str  # The name without its number.
    number: int
    by_epoch: bool
    is_best: bool

    def is_after(self, meta: dict) -> bool:
        """Whether it was saved later in training than the checkpoint with that meta."""
        return self.number > meta.get('epoch' if self.by_epoch else 'iter', 0)


class Names:
    def __init__(self, hooks: Iterable[CheckpointHook]) -> None:
        templates = _USUAL | {hook.filename_tmpl: hook.by_epoch for hook in hooks}
        self._patterns = {_pattern(text): by_epoch for text, by_epoch in templates.items()}

    def parse(self, name: str) -> Name | None:
        for pattern, by_epoch in self._patterns.items():
            if match := pattern.fullmatch(name):
                number = int(match.groupdict().get('number') or 0)
                return Name(re.sub(r'\d+', '', name), number, by_epoch, bool(match['best']))
        return None


def _pattern(template: str) -> re.Pattern:
    """Also for the names that ``save_best`` makes of it."""
    parts = map(re.escape, re.split(r'\{[^}]*\}', template, maxsplit=1))
    return re.compile('(?P<best>best_.+_)?' + r'(?P<number> *\d+)'.join(parts))


def step_of(name: str) -> int | None:
    """That of a checkpoint which the runner has written itself."""
    match = re.fullmatch(STEP_NAME.format(r'(\d+)'), name)
    return int(match[1]) if match else None
