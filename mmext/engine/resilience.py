"""The ``resilience`` dict of a config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Protocol, runtime_checkable

from mmext.core.options import positive_number, true_or_false, whole_number

from .start_request import StartRequest

_PERCENT = re.compile(r'(100|\d{1,2}(\.\d+)?) ?%')


@dataclass(frozen=True)
class Resilience:
    """docs/reference.md describes each option."""

    checkpoint_minutes: float | None = 30
    on_non_finite: str = 'skip'
    max_skipped_steps: int = 10
    max_bad_samples: int | str = '1%'
    seed_steps: bool = True
    hooks: bool = True
    on_oom: str = 'retry'
    share_datasets: bool = True

    def __post_init__(self) -> None:
        if self.checkpoint_minutes is not None:
            positive_number(self.checkpoint_minutes, 'resilience.checkpoint_minutes')
        if self.on_oom not in ('retry', 'raise'):
            raise ValueError(f"resilience.on_oom={self.on_oom!r} must be 'retry' or 'raise'")
        if self.on_non_finite not in ('skip', 'raise'):
            raise ValueError(
                f"resilience.on_non_finite={self.on_non_finite!r} must be 'skip' or 'raise'"
            )
        whole_number(self.max_skipped_steps, 'resilience.max_skipped_steps')
        self.bad_sample_limit(0)
        true_or_false(self.seed_steps, 'resilience.seed_steps')
        true_or_false(self.hooks, 'resilience.hooks')
        true_or_false(self.share_datasets, 'resilience.share_datasets')

    @classmethod
    def parse(cls, options: Mapping | None) -> 'Resilience':
        known = [field.name for field in fields(cls)]
        if not isinstance(options, Mapping | None) or set(options or ()) - set(known):
            raise ValueError(f'resilience={options!r} must be a dict with keys among {known}')
        return cls(**options or {})

    def bad_sample_limit(self, dataset_size: int) -> int:
        most = self.max_bad_samples
        if isinstance(most, str) and (match := _PERCENT.fullmatch(most)):
            share = Fraction(match[1]) / 100
            return max(1, int(share * dataset_size)) if share else 0
        if type(most) is not int or most < 0:
            raise ValueError(
                f"resilience.max_bad_samples={most!r} must be a share such as '1%', or a whole number"
            )
        return most


@runtime_checkable
class HasResilience(Protocol):
    resilience: Resilience
    first_step: int
    request: StartRequest | None
