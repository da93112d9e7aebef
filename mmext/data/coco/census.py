"""How many labels of each class a COCO file has given, and why the others were left out."""

from collections import Counter
from dataclasses import dataclass, field

_LISTED = 100  # Of the classes, in the log.


@dataclass
class Census:
    file: str
    classes: list[str]
    file_order: list[str]  # The classes, as mmdet would have numbered them.
    absent: list[str]  # Those that the file has no category for.
    is_counted: bool = False
    counts: Counter[str] = field(default_factory=Counter)  # By class, without the crowds.
    crowds: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)  # By their category, which is no class.
    dropped: Counter[str] = field(default_factory=Counter)  # By the reason.
    without_area: int = 0
    without_outline: int = 0

    @property
    def total(self) -> int:
        return sum(part.total() for part in (self.counts, self.crowds, self.others, self.dropped))

    def __str__(self) -> str:
        if not self.is_counted:
            return f"{self.file} has its classes numbered in the metainfo's order."
        counts = [f'{name} {self.counts[name]:,}' for name in self.classes[:_LISTED]]
        if len(self.classes) > _LISTED:
            counts.append(f'and {len(self.classes) - _LISTED:,} more classes')
        reasons = {
            'crowds, which are ignored': self.crowds.total(),
            f'of other categories {[name for name, _ in self.others.most_common(5)]}': (
                self.others.total()
            ),
            **self.dropped,
        }
        left_out = ', '.join(f'{count:,} {reason}' for reason, count in reasons.items() if count)
        parts = [
            f'{self.file} has the labels {", ".join(counts)}',
            f'Left out: {left_out or "none"}',
        ]
        if self.without_area:
            parts.append(f"{self.without_area:,} state no area, and get their box's")
        if self.file_order != self.classes:
            parts.append("The classes are numbered in the metainfo's order, and not in the file's")
        return '. '.join(parts) + '.'
