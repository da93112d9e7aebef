"""The optimizer's wrapper under ResilientRunner."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Protocol

import torch
from mmengine.optim import BaseOptimWrapper

from mmext.compat.classes import mix_in


class UpdateGuards(Protocol):
    def backward(
        self, wrapper: BaseOptimWrapper, loss: torch.Tensor, run: Callable[[], None]
    ) -> None: ...

    def update(self, run: Callable[[], None]) -> None: ...


class GuardedOptimWrapper(BaseOptimWrapper):
    """A model calls ``backward`` and ``step`` by itself, so the guards take them over here."""

    guards: UpdateGuards | None = None  # While a loop trains.

    # A step is this many batches, and counts as one. The last is the one that may update.
    batches, is_last_batch = 1, True

    def backward(self, loss: torch.Tensor, *args: object, **kwargs: object) -> None:
        def run() -> None:
            backward(loss, *args, **kwargs)
            if not self.is_last_batch:
                self._inner_count -= 1

        backward = super().backward
        if self.guards:
            self.guards.backward(self, loss, run)
        else:
            run()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return super().scale_loss(loss if self.batches == 1 else loss / self.batches)

    def should_update(self) -> bool:
        return self.is_last_batch and super().should_update()

    def should_sync(self) -> bool:
        return self.is_last_batch and super().should_sync()

    def counts_now(self) -> Callable[[], None]:
        """Between steps. The result takes the wrapper back to here."""
        return partial(self.__dict__.update, _inner_count=self._inner_count, is_last_batch=True)

    def step(self, *args: object, **kwargs: object) -> None:
        self.guarded_step(super().step, *args, **kwargs)

    def guarded_step(self, step: Callable, *args: object, **kwargs: object) -> None:
        if self.guards:
            self.guards.update(partial(step, *args, **kwargs))
        else:
            step(*args, **kwargs)

    @classmethod
    def adopt(cls, wrapper: BaseOptimWrapper) -> 'GuardedOptimWrapper':
        if not isinstance(wrapper, cls):
            guarded = mix_in(wrapper, cls)
            # A scheduler that was built earlier has set `step` on the object, which hides ours.
            if step := vars(guarded).get('step'):
                wrapper.step = wraps(step)(partial(cls.guarded_step, guarded, step))
        return wrapper
