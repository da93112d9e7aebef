"""What a resumed run needs beyond MMEngine's checkpoint, which holds only rank 0's model.

Ranks share their weights. They do not share BatchNorm's statistics, the gradients of an
accumulation that is under way, or what hooks and heads offer through ``state_dict``.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypedDict

import torch
from mmengine import dist
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from mmengine.utils import apply_to
from torch import Tensor, nn

from mmext.compat.hidden_state import Owner, read_hidden_state, write_hidden_state
from mmext.compat.runners import as_on_rank_0, bare_model, is_accumulating, optim_wrappers
from mmext.core.protocols import Stateful
from mmext.dist.store import job_store

# Seconds that rank 0 waits for the others to save too. A hook may be saving on rank 0 alone.
PATIENCE = 30.0
# The others can wait for longer, since rank 0 first writes logs and removes old checkpoints.
_PATIENCE_WITH_RANK_0 = 600.0

Tensors = dict[str, torch.Tensor]
_saves: Counter = Counter()  # By run and step. It gives each save the same name on all ranks.
_Access = tuple[Callable[[], object], Callable]  # Reads one object's state, and writes it.


class SavedRank(TypedDict):
    buffers: Tensors  # Only those that differ from rank 0's.
    gradients: Tensors
    hidden: dict[str, object]


def gather_rank_states(runner: Runner) -> list[SavedRank] | None:
    """On rank 0 every rank's state, and elsewhere none. None if not all ranks have made this call."""
    if not _all_ranks_are_saving(runner):
        runner.logger.warning(
            f'Only some ranks called save_checkpoint within {PATIENCE:.0f} s, so this checkpoint '
            "lacks the other ranks' buffers and gradients: call it on every rank."
        )
        return None
    buffers = {name: buffer.cpu() for name, buffer in _buffers(runner).items()}
    first = as_on_rank_0(buffers)
    state = SavedRank(
        buffers=_unlike(buffers, first),
        gradients=_pending_gradients(runner),
        hidden=hidden_state_only(runner)['hidden'],
    )
    # In turns, since for a gather NCCL connects rank 0 to every rank, with memory that torch's
    # allocator may have taken by now. A broadcast goes round the connections that it has.
    states = [state] if runner.rank == 0 else []
    for rank in range(1, runner.world_size):
        shared = [state]
        dist.broadcast_object_list(shared, src=rank)
        states += shared if runner.rank == 0 else ()
    return states


def own_rank_state(runner: Runner) -> SavedRank:
    """All of it, read without a collective. ``join_rank_states`` takes one from each rank."""
    buffers = {name: buffer.cpu() for name, buffer in _buffers(runner).items()}
    gradients = _own_gradients(runner) if _has_pending_gradients(runner) else {}
    return SavedRank(
        buffers=buffers, gradients=gradients, hidden=hidden_state_only(runner)['hidden']
    )


def join_rank_states(states: list[SavedRank], device: torch.device) -> list[SavedRank]:
    """What ``gather_rank_states`` would have given."""
    first = states[0]['buffers']
    gradients = [state['gradients'] for state in states]
    if not keeps_each_ranks_gradients(device):
        totals = {name: mean * len(states) for name, mean in _mean_gradients(states).items()}
        gradients = [totals, *({} for _ in states[1:])]
    return [
        SavedRank(buffers=_unlike(state['buffers'], first), gradients=own, hidden=state['hidden'])
        for state, own in zip(states, gradients, strict=True)
    ]


def _unlike(buffers: Tensors, first: Tensors) -> Tensors:
    return {
        name: buffer.clone()
        for name, buffer in buffers.items()
        if name in first and not torch.equal(buffer, first[name])
    }


def hidden_state_only(runner: Runner) -> SavedRank:
    """The little that a rank can save without the others."""
    objects = _stateful_objects(runner)
    hidden = read_hidden_state(objects) | read_own_state([*runner.hooks, bare_model(runner)])
    return SavedRank(buffers={}, gradients={}, hidden=hidden)


def _all_ranks_are_saving(runner: Runner) -> bool:
    """Asked through the store, since a collective that one rank misses would hang the job."""
    if runner.world_size == 1:
        return True
    _saves[runner.timestamp, runner.iter] += 1
    key = f'save/{runner.timestamp}/{runner.iter}/{_saves[runner.timestamp, runner.iter]}'
    patience = _PATIENCE_WITH_RANK_0 if runner.rank else PATIENCE
    all_came = job_store().barrier(f'{key}/came', runner.world_size, patience)
    return job_store().agree(key, str(all_came)) == 'True'


def _has_pending_gradients(runner: Runner) -> bool:
    return any(map(is_accumulating, optim_wrappers(runner.optim_wrapper)))


def _own_gradients(runner: Runner) -> Tensors:
    trained = ((name, p) for name, p in bare_model(runner).named_parameters() if p.requires_grad)
    return {name: p.grad.cpu().clone() for name, p in trained if p.grad is not None}


def _pending_gradients(runner: Runner) -> Tensors:
    if not _has_pending_gradients(runner):
        return {}
    trained = {name: p for name, p in bare_model(runner).named_parameters() if p.requires_grad}
    if runner.world_size == 1 or keeps_each_ranks_gradients(next(iter(trained.values())).device):
        return _own_gradients(runner)
    totals = {}
    for name, parameter in trained.items():
        total = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        dist.all_reduce(total)
        if runner.rank == 0 and total.any():
            totals[name] = total.cpu()
    return totals


def keeps_each_ranks_gradients(device: torch.device) -> bool:
    """Otherwise rank 0 keeps their sum, which gives the same update but for rounding.

    A job on GPUs may have hundreds of ranks, whose gradients would not fit in one checkpoint.
    """
    return device.type == 'cpu'


def restore_rank_state(runner: Runner, states: list[SavedRank]) -> None:
    same_ranks = len(states) == runner.world_size
    own = states[runner.rank if same_ranks else 0]
    write_hidden_state(_stateful_objects(runner), own['hidden'])
    for name, buffer in _buffers(runner).items():
        if name in own['buffers'] and own['buffers'][name].shape == buffer.shape:
            buffer.copy_(own['buffers'][name])

    each_has_its_own = same_ranks and all(state['gradients'] for state in states)
    gradients = own['gradients'] if each_has_its_own else _mean_gradients(states)
    parameters = dict(bare_model(runner).named_parameters())
    names = [name for name in gradients if name in parameters and parameters[name].requires_grad]
    if names:
        # Through autograd, or DDP's find_unused_parameters would not count these as used.
        torch.autograd.backward(
            [parameters[name] for name in names],
            [gradients[name].to(parameters[name].device) for name in names],
        )


def restore_own_state(runner: Runner, states: list[SavedRank]) -> None:
    """Call this after ``before_train``, in which a user's hook may set up its state from nothing."""
    own = states[runner.rank if len(states) == runner.world_size else 0]
    write_own_state([*runner.hooks, bare_model(runner)], own['hidden'])


def _mean_gradients(states: list[SavedRank]) -> Tensors:
    means: Tensors = {}
    for state in states:
        for name, gradient in state['gradients'].items():
            means[name] = means.get(name, 0) + gradient / len(states)
    return means


def _buffers(runner: Runner) -> Tensors:
    averages = [hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)]
    return {
        f'{number}/{name}': buffer.detach()
        for number, model in enumerate([bare_model(runner), *averages])
        for name, buffer in model.named_buffers()
    }


def _stateful_objects(runner: Runner) -> list[Owner]:
    return [*runner.hooks, *optim_wrappers(runner.optim_wrapper), *bare_model(runner).modules()]


def read_own_state(objects: Iterable[Owner]) -> dict[str, object]:
    states = {key: read() for key, (read, _) in _accesses(objects)}
    return apply_to(states, lambda value: isinstance(value, Tensor), lambda t: t.detach().cpu())


def write_own_state(objects: Iterable[Owner], states: dict[str, object]) -> None:
    for key, (_, write) in _accesses(objects):
        if key in states:
            write(states[key])


def _accesses(objects: Iterable[Owner]) -> Iterator[tuple[str, _Access]]:
    """A hook goes by its class, so that it finds its state after others were added or removed."""
    seen: Counter = Counter()
    for owner in objects:
        if isinstance(owner, nn.Module):
            for name, module in owner.named_modules():
                yield from _of_module(f'state_dict/model/{name}', module)
        elif isinstance(owner, Stateful):
            kind = type(owner).__name__
            yield f'state_dict/{kind}/{seen[kind]}', (owner.state_dict, owner.load_state_dict)
            seen[kind] += 1


def _of_module(key: str, module: nn.Module) -> Iterator[tuple[str, _Access]]:
    """The weights hold only rank 0's extra state, and loading them calls no ``load_state_dict``."""
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        yield f'{key}/extra', (module.get_extra_state, module.set_extra_state)
    if type(module).load_state_dict is not nn.Module.load_state_dict:
        yield key, (partial(_beside_weights, module), partial(_load_beside_weights, module))
    for name, part in vars(module).items():  # An assigner, say, which is no module.
        if isinstance(part, nn.Module):  # Kept out of the weights on purpose, as a teacher is.
            continue
        if hasattr(type(part), 'load_state_dict') and isinstance(part, Stateful):
            yield f'{key}/{name}', (part.state_dict, part.load_state_dict)


def _beside_weights(module: nn.Module) -> dict:
    weights = nn.Module.state_dict(module)
    return {key: value for key, value in module.state_dict().items() if key not in weights}


def _load_beside_weights(module: nn.Module, state: dict) -> None:
    module.load_state_dict({**module.state_dict(), **state})
