"""``Runner.train`` initialises the model, also after a script has loaded or resumed its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


class LoadedWeights:
    """Keeps what was loaded through that. Whatever the file lacked is still initialised."""

    def __init__(self) -> None:
        self._tensors: set[Tensor] = set()
        self._values: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def loading(self, model: nn.Module) -> Iterator[None]:
        # torch counts the writes to each tensor, so it does not matter how keys were renamed.
        versions = [(t, t._version) for t in (*model.parameters(), *model.buffers())]
        yield
        self._tensors |= {tensor for tensor, version in versions if tensor._version != version}

    def copy_out(self) -> None:
        self._values = [(tensor, tensor.detach().to('cpu', copy=True)) for tensor in self._tensors]

    def put_back(self) -> None:
        while self._values:
            tensor, value = self._values.pop()
            tensor.data.copy_(value)
