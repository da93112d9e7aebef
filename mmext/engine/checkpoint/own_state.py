"""The state that a user's hooks and heads offer through ``state_dict`` and ``load_state_dict``."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from mmengine.utils import apply_to
from torch import Tensor, nn

from mmext.core.protocols import Stateful

_Access = tuple[Callable[[], object], Callable]  # Reads one object's state, and writes it.


def read_own_state(objects: Iterable[object]) -> dict[str, object]:
    states = {key: read() for key, (read, _) in _accesses(objects)}
    return apply_to(states, lambda value: isinstance(value, Tensor), lambda t: t.detach().cpu())


def write_own_state(objects: Iterable[object], states: dict[str, object]) -> None:
    for key, (_, write) in _accesses(objects):
        if key in states:
            write(states[key])


def _accesses(objects: Iterable[object]) -> Iterator[tuple[str, _Access]]:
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
