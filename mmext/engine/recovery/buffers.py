"""Keeps a model's buffers as they were before a step, whose forward pass may spoil them."""

from collections import defaultdict

import torch

from mmext.compat.torch_internals import flat_copy


class BufferBackup:
    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
        ]
        self._is_kept_after_hooks = False
        self._variance_places = [place for place in self._places if place[1] == 'running_var']
        self._buffers: list[torch.Tensor | None] = []
        self._copies: list[tuple[list[torch.Tensor], torch.Tensor]] = []

    def variances(self) -> list[torch.Tensor]:
        """BatchNorm's, which can overflow while the loss stays finite."""
        return [getattr(module, name) for module, name in self._variance_places]

    def keep_before_hooks(self) -> None:
        if not self._is_kept_after_hooks:  # One copy a step is enough.
            self._keep()

    def keep_after_hooks(self) -> None:
        """For the retry, which must not undo what the hooks before a step have done."""
        self._is_kept_after_hooks = True
        self._keep()

    def _keep(self) -> None:
        self._copies = []  # Freed first, so that there are never two copies.
        self._buffers = [getattr(module, name) for module, name in self._places]
        alike = defaultdict(list)
        for buffer in self._buffers:
            if buffer is not None and not buffer.is_sparse:
                alike[buffer.dtype, buffer.device].append(buffer)
        # One copy for each type: a GPU would take longer over a copy for each buffer.
        with torch.no_grad():
            for group in alike.values():
                self._copies.append((group, flat_copy(group)))

    def restore(self) -> None:
        for (module, name), buffer in zip(self._places, self._buffers, strict=True):
            setattr(module, name, buffer)  # The module may have assigned a new tensor.
        for group, copy in self._copies:
            for buffer, part in zip(group, copy.split([b.numel() for b in group]), strict=True):
                # Through .data, since a later backward pass of this step may have saved the buffer.
                buffer.data.copy_(part.view_as(buffer))
