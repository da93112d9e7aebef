"""The ``resilience`` dict of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Protocol, runtime_checkable

from mmext.core.options import true_or_false


@dataclass(frozen=True)
class Resilience:
    """docs/resuming.md describes each option."""

    seed_steps: bool = True
    hooks: bool = True

    @classmethod
    def parse(cls, options: Mapping | None) -> 'Resilience':
        known = [field.name for field in fields(cls)]
        if not isinstance(options, Mapping | None) or set(options or ()) - set(known):
            raise ValueError(f'resilience={options!r} must be a dict with keys among {known}')
        return cls(**{k: true_or_false(v, f'resilience.{k}') for k, v in (options or {}).items()})


@runtime_checkable
class HasResilience(Protocol):
    resilience: Resilience
