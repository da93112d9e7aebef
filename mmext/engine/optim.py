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
    _awaits_batches = False  # Some models call step and zero_grad without asking should_update.

    def backward(self, loss: torch.Tensor, *args: object, **kwargs: object) -> None:
        # No closure: a traceback would keep that, and with it the graph of a pass that has failed.
        run = partial(self._backward_of_batch, loss, *args, **kwargs)
        if self.guards:
            self.guards.backward(self, loss, run)
        else:
            run()

    def _backward_of_batch(self, loss: torch.Tensor, *args: object, **kwargs: object) -> None:
        super().backward(loss if self.batches == 1 else loss / self.batches, *args, **kwargs)
        self._awaits_batches = not self.is_last_batch
        self._inner_count -= self._awaits_batches

    def zero_grad(self, *args: object, **kwargs: object) -> None:
        if not self._awaits_batches:
            super().zero_grad(*args, **kwargs)

    def should_update(self) -> bool:
        return self.is_last_batch and super().should_update()

    def should_sync(self) -> bool:
        return self.is_last_batch and super().should_sync()

    def counts_now(self) -> Callable[[], None]:
        """Between steps. The result takes the wrapper back to here."""
        return partial(
            self.__dict__.update,
            _inner_count=self._inner_count,
            is_last_batch=True,
            _awaits_batches=False,
        )

    def step(self, *args: object, **kwargs: object) -> None:
        self.guarded_step(super().step, *args, **kwargs)

    def guarded_step(self, step: Callable, *args: object, **kwargs: object) -> None:
        if self._awaits_batches:
            return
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
