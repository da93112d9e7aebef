"""The line in the log that says what was resumed, from where, and whether the order is exact."""

import logging
from dataclasses import dataclass, field

from mmext.core.protocols import Batch
from mmext.data.position import Sharding

from .progress import Progress


@dataclass
class ResumeNote:
    parts: list[str]
    saved: Progress  # As the checkpoint has it.
    caveats: list[str] = field(
        default_factory=list
    )  # Reasons that samples may be repeated or lost.

    def line(
        self,
        source: str,
        sharding: Sharding,
        replayed_batch: Batch | None,
        seed_steps: bool,
        rescales: bool,
    ) -> tuple[int, str]:
        """The level and the text.

        Args:
            replayed_batch: What the sampler now gives for the checkpoint's last step, or None if
                that step was not drawn again.
            rescales: Whether ``auto_scale_lr`` has set the rate for this job's batch.
        """
        saved, caveats = self.saved, list(self.caveats)
        if saved.last_batch and replayed_batch is not None and replayed_batch != saved.last_batch:
            caveats.append(
                "the sampler no longer gives the checkpoint's last batch, because the dataset, the "
                'sampler or cache.size has changed, or the sampler does not follow from its seed'
            )
        changes = (
            _changes(saved.position.segments[-1].sharding, sharding)
            if saved.position.segments
            else []
        )
        if caveats:
            order = f'is not exact, and samples may be repeated or skipped: {"; ".join(caveats)}'
        elif changes:
            order = 'is not exact, but no draw of the epoch is repeated or lost, padding aside'
        elif saved.last_batch or not saved.steps:
            order = 'is exact'
        else:
            order = 'is exact if the data and the number of ranks are the same as they were'
        sentences = [
            f'Resumed {", ".join(self.parts)} from {source}, {self._where()}',
            *changes,
            f'The order of samples {order}',
        ]
        if changes:
            sentences.append(f'The learning rate is {"" if rescales else "not "}rescaled')
        elif not seed_steps:
            sentences.append("Random transforms and layers will differ from an unbroken run's")
        level = logging.WARNING if caveats or changes else logging.INFO
        return level, '. '.join(sentences) + '.'

    def _where(self) -> str:
        saved, position = self.saved, self.saved.position
        if not saved.by_epoch:
            return f'after step {saved.steps}'
        within = 'at the end of' if saved.epoch_ended else f'{position.steps} steps into'
        return f'after step {saved.steps}, {within} epoch {position.epoch + 1}'


def _changes(old: Sharding, new: Sharding) -> list[str]:
    names = 'world size', 'batch size', 'number of machines'
    return [
        f'The {name} was {was} in the checkpoint and is now {now}'
        for name, was, now in zip(names, old, new, strict=True)
        if was != now
    ]
