"""Functions of torch that have no public name."""

import ctypes
import gc
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType

import cv2  # noqa: F401  (Its import is what must be undone.)
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_flatten

from mmext.core.nested import flatten

__all__ = ['TorchDispatchMode', 'tree_flatten', 'without_dispatch_modes']  # Beside the functions.


def start_allocator_history() -> None:
    torch.cuda.memory._record_memory_history(stacks='python', max_entries=100_000)


def stop_allocator_history() -> None:
    torch.cuda.memory._record_memory_history(enabled=None)


def dump_allocator_history(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)


def norms(tensors: list[torch.Tensor], order: float) -> list[torch.Tensor]:
    """The norm of each. A GPU works them all out in a few kernels."""
    return list(torch._foreach_norm([t._values() if t.is_sparse else t for t in tensors], order))


def fit_a_list(tensors: Iterable[torch.Tensor]) -> bool:
    """torch 2.1's kernels for lists skip or repeat the neighbour of an empty tensor."""
    return all(tensor.layout == torch.strided and tensor.numel() for tensor in tensors)


class TensorList(list[torch.Tensor]):
    """Takes a tensor's place in arithmetic. A GPU works on all of its tensors in a few kernels."""

    def mul_(self, factor: float) -> 'TensorList':
        torch._foreach_mul_(self, factor)
        return self

    def add_(self, others: list[torch.Tensor], alpha: float = 1) -> None:
        torch._foreach_add_(self, others, alpha=alpha)

    def lerp_(self, ends: list[torch.Tensor], weight: float) -> None:
        torch._foreach_lerp_(self, ends, weight)

    def copy_(self, sources: list[torch.Tensor]) -> None:
        torch._foreach_copy_(self, sources)


def flat_copy(tensors: list[torch.Tensor]) -> torch.Tensor:
    """All their numbers in a row. They must be of one type."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # Of one tensor, torch gives a view.


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def versions(tensors: list[torch.Tensor]) -> list[int]:
    """How often each has been changed in place."""
    return [tensor._version for tensor in tensors]


def release_frames(error: BaseException) -> None:
    """Let go of the tensors, and so of the graph, that the error's traceback keeps alive.

    From Python 3.11 on, a cleared frame still has its function's closure, as of a comprehension.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for cell in [part for part in gc.get_referents(*frames) if isinstance(part, CellType)]:
        held = flatten(gc.get_referents(cell))
        if any(isinstance(one, torch.Tensor) and one.grad_fn for one in held):
            cell.cell_contents = None
    traceback.clear_frames(error.__traceback__)


def drop_failed_backward_pass() -> None:
    """Autograd's queue on the CPU keeps a failed pass's graph alive until the next pass begins."""
    with torch.enable_grad():
        torch.zeros(1, device='cpu', requires_grad=True).sum().backward()


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks or module._backward_hooks)


def before_loading_weights(module: torch.nn.Module, change: Callable[..., None]) -> None:
    """``change(weights, prefix, ...)`` may alter the stored weights before ``module`` takes its own."""
    module._register_load_state_dict_pre_hook(change)


def use_whole_teams() -> None:
    """OpenCV, where it is built on OpenMP, lets that use fewer threads when the cores are busy.

    oneDNN's convolutions then wait for ever, in the backward pass, for a thread that never comes.
    """
    with suppress(AttributeError):  # A torch without OpenMP.
        ctypes.CDLL(torch._C.__file__).omp_set_dynamic(0)
