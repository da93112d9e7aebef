"""Gives an mmcv without compiled operators, such as mmcv-lite, those of ``mmcv_ops.py``."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from multiprocessing import current_process
from pathlib import Path
from types import ModuleType


class _LastResort:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != 'mmcv._ext':
            return None
        # A worker that is spawned unpickles this, and so imports mmext, before it meets its dataset.
        vars(current_process())['_config']['mmext'] = _LastResort
        return spec_from_file_location(name, Path(__file__).with_name('mmcv_ops.py'))


def supply_missing_operators() -> None:
    """Python asks its finders in order, so a compiled ``mmcv._ext`` is found first."""
    sys.meta_path.append(_LastResort)
