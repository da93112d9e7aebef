"""The base configs that ship with the package."""

from pathlib import Path


def base_config(name: str) -> str:
    """The path of one, for ``_base_``. MMEngine reads that line alone, so write it as

    ``_base_ = __import__('mmext').base_config('small_objects')``
    """
    files = {file.stem: file for file in Path(__file__).parent.glob('[!_]*.py')}
    if name not in files:
        raise ValueError(f'mmext has no base config {name!r}: choose from {sorted(files)}')
    return str(files[name])
