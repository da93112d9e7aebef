"""Reads the tensors and plain values of a file from ``torch.save``, and runs none of its code.

torch's own ``weights_only`` can be made to run code before torch 2.6, and refuses a whole
checkpoint for one unknown class. Here no name in the file is ever imported.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
import torch

_STORAGES = dict(
    Float=torch.float32,
    Double=torch.float64,
    Half=torch.float16,
    BFloat16=torch.bfloat16,
    Long=torch.int64,
    Int=torch.int32,
    Short=torch.int16,
    Char=torch.int8,
    Byte=torch.uint8,
    Bool=torch.bool,
)
_NUMBERS = {f'{kind}{size}' for kind in 'biuf' for size in (1, 2, 4, 8)}  # As numpy names them.


class Inert:
    """Stands for an object of any other class, and keeps what it would have been made from."""

    arguments: tuple = ()
    state: object = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, values: object) -> None:
        pass


def _numpy_values(dtype: Inert, data: bytes) -> np.ndarray:
    code = dtype.arguments[0]
    return np.frombuffer(data, code if code in _NUMBERS else f'U{int(code.removeprefix("U"))}')


def as_plain(value: object) -> object:
    """With a list for each numpy array, as a palette may be, and None for any other object."""
    if isinstance(value, Mapping):
        return {key: as_plain(part) for key, part in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return type(value)(map(as_plain, value))
    if isinstance(value, Inert) and value.arguments[1:] == ((0,), b'b'):
        _, shape, dtype, is_fortran, data = value.state  # type: ignore[misc]
        return _numpy_values(dtype, data).reshape(shape, order='CF'[is_fortran]).tolist()  # type: ignore
    return value if isinstance(value, str | bytes | int | float) else None


def _builders() -> dict[str, Callable]:
    """Made anew for each use, since a pickle can change the attributes of what it is given."""
    return {
        'OrderedDict': OrderedDict,
        'encode': lambda text, _: text.encode('latin1'),
        'bytes': lambda: b'',
        'scalar': lambda dtype, data: _numpy_values(dtype, data)[0].item(),
        '_rebuild_tensor_v2': lambda flat, at, size, steps, *_: flat.as_strided(size, steps, at),
        '_rebuild_parameter': lambda tensor, *_: tensor,
    }


def read_inertly(path: str | Path) -> object:
    """Raises ValueError for a file that is damaged, or not from ``torch.save``."""

    @cache
    def storage(key: str, dtype: torch.dtype) -> torch.Tensor:
        data = bytearray(archive.read(f'{folder}/data/{key}'))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            if module == 'torch' and name.removesuffix('Storage') in _STORAGES:
                return _STORAGES[name.removesuffix('Storage')]
            is_known = module.partition('.')[0] in ('torch', 'numpy', 'collections', '_codecs')
            builder = _builders().get(name) if is_known or name == 'bytes' else None
            return builder or type('Inert', (Inert,), {})

        def persistent_load(self, identity: tuple) -> torch.Tensor:
            return storage(identity[2], identity[1])

    with open(path, 'rb') as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (
                    sum(entry.file_size for entry in archive.infolist())
                    > 8 * Path(path).stat().st_size
                ):
                    raise ValueError('it unpacks to far more than weights do')
                folder = archive.namelist()[0].partition('/')[0]
                return Reader(io.BytesIO(archive.read(f'{folder}/data.pkl'))).load()
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise ValueError(
                f'{path} cannot be read as a model or a checkpoint ({error}): give a whole .pth file'
            ) from error


def plain_weights(stored: Mapping) -> OrderedDict[str, torch.Tensor]:
    """With the layers' versions, without which mmdet would rename the keys of some heads."""
    weights = OrderedDict((k, v.clone()) for k, v in stored.items() if isinstance(v, torch.Tensor))
    vars(weights)['_metadata'] = as_plain(getattr(stored, '_metadata', {}))
    return weights
