"""The scenes that cannot be mapped."""

from collections.abc import Sequence
from pathlib import Path

from mmext.core.atomic_write import atomic_write
from mmext.core.log import get_logger
from mmext.core.tokens import without_tokens
from mmext.det.input_check import InputMismatch
from mmext.geo.io.scene_names import absolute, public_name


class Skipped:
    def __init__(self, paths: Sequence[str], is_allowed: bool) -> None:
        self._paths, self._is_allowed = paths, is_allowed
        self.reasons: dict[int, str] = {}  # By the scene's number.

    def add(self, number: int, error: OSError | ValueError) -> None:
        """Raises, unless skipping is allowed."""
        if not self._is_allowed:
            also = ', and --as-is takes them as they are' * isinstance(error, InputMismatch)
            kind = OSError if isinstance(error, OSError) else ValueError
            text = (
                f'{str(error).removesuffix(".")}. (--skip-bad goes on without such scenes{also}.)'
            )
            raise kind(text) from error
        if number not in self.reasons:
            get_logger().warning(without_tokens(f'Skipped: {error}'))
        self.reasons[number] = str(error)

    def all_of_them(self) -> ValueError:
        first = self.reasons[min(self.reasons)]
        return ValueError(f'no scene can be mapped, so nothing is written. The first: {first}')

    def write(self, listing: Path) -> None:
        """As a list that ``scenes`` can take, with each reason as a comment."""
        if not self.reasons:
            listing.unlink(missing_ok=True)
            return
        lines = (
            f'# {" ".join(without_tokens(reason).split())}\n'
            f'{public_name(absolute(self._paths[number]))}\n'
            for number, reason in sorted(self.reasons.items())
        )
        with atomic_write(listing, 'Make room, and go on with --resume.') as partial:
            partial.write_text(''.join(lines), 'utf-8', 'backslashreplace')
