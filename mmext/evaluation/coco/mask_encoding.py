"""Run-length encodes predicted masks, which is most of the time that scoring them takes."""

import ctypes
from collections import UserList
from itertools import pairwise

import numpy as np
import torch

_GPU_PIXELS_AT_A_TIME = 2**25  # Their flags take as many bytes of its memory.

# These skip a mask's empty rows as fast as memory can be read, and numpy does not.
_find_first, _find_last = (_libc := ctypes.CDLL(None)).memchr, _libc.memrchr
_find_first.argtypes = _find_last.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_find_first.restype = _find_last.restype = ctypes.c_void_p


class EncodedMasks(UserList):
    """Not a list, so that MMEngine does not search each mask for tensors before the metric."""


def encode_masks(masks: np.ndarray | torch.Tensor) -> EncodedMasks:
    """COCO's RLE of each of N x H x W masks, byte for byte as pycocotools writes it.

    COCO's runs go down the columns. Transposing a mask to follow them is slow, so this finds where
    each row differs from the row above, and sorts those places into columns. Of masks on a GPU,
    only those places are copied to the host.
    """
    count, height, width = masks.shape
    if isinstance(masks, torch.Tensor) and masks.device.type != 'cpu':
        masks = masks if masks.dtype == torch.bool else masks.to(torch.uint8) != 0
        changes = _changes_on_a_gpu(masks)
        heads, feet = masks[:, 0].cpu().numpy(), masks[:, -1].cpu().numpy()
    else:
        masks = np.asarray(masks)
        masks = np.ascontiguousarray(masks if masks.dtype == bool else masks.astype(np.uint8), bool)
        changes = _changes(masks)
        heads, feet = masks[:, 0], masks[:, -1]

    pixels = height * width
    kind: np.typing.DTypeLike = np.int32 if (count + 1) * pixels < 2**31 else np.int64
    lines = (changes := changes.astype(kind)) // width + 1
    owners = lines // height
    rows, cols = lines - owners * height, changes - (lines - 1) * width
    # A column's head follows the foot of the column before, and a mask begins with a run of 0s.
    turns = heads.copy()
    turns[:, 1:] ^= feet[:, :-1]
    within = (owners * pixels + cols * height + rows)[rows > 0]
    ends = np.arange(1, count + 1, dtype=kind) * pixels
    places = np.concatenate([[0], within, np.flatnonzero(turns) * height, ends], dtype=kind)
    places.sort()
    texts = _compressed(np.diff(places), np.append(0, places.searchsorted(ends)))
    size = [height, width]  # One list for all, since each would be work for the garbage collector.
    return EncodedMasks([{'size': size, 'counts': text} for text in texts])


def _changes(masks: np.ndarray) -> np.ndarray:
    """The flat index of each pixel unlike the one below. Few are, so it compares eight at once."""
    _, height, width = masks.shape
    flat, pixels, address = masks.reshape(-1), height * width, masks.ctypes.data
    above, below = flat[:-width], flat[width:]
    whole = len(above) // 8 * 8
    upper, lower = above[:whole].view(np.uint64), below[:whole].view(np.uint64)
    found, bits, starts, end = [np.empty(0, int)], [np.empty(0, np.uint64)], [0], 0
    for mask in range(address, address + len(flat), pixels):
        if first := _find_first(mask, 1, pixels):
            start = max(end, (first - address - width) // 8)
            end = (_find_last(mask, 1, pixels) - address) // 8 + 1
            one, other = upper[start:end], lower[start:end]
            found.append(words := (one != other).nonzero()[0])
            bits.append(one[words] ^ other[words])
            starts.append(start)
    words = np.concatenate(found) + np.repeat(starts, list(map(len, found)))
    (changed,) = np.concatenate(bits).view(bool).nonzero()
    rest = whole + np.flatnonzero(above[whole:] != below[whole:])
    return np.append(8 * words[changed >> 3] + (changed & 7), rest)


def _changes_on_a_gpu(masks: torch.Tensor) -> np.ndarray:
    flat, width = masks.reshape(-1), masks.shape[2]
    above, below, found = flat[:-width], flat[width:], [np.empty(0, int)]
    for start in range(0, len(above), _GPU_PIXELS_AT_A_TIME):
        part = slice(start, start + _GPU_PIXELS_AT_A_TIME)
        found.append((above[part] != below[part]).nonzero().cpu().numpy()[:, 0] + start)
    return np.concatenate(found)


def _compressed(runs: np.ndarray, cuts: np.ndarray) -> list[bytes]:
    """COCO's text for the runs between each two ``cuts``.

    From its fourth run on, a mask has the difference from the run two before. Each number is
    signed, and takes five bits a character, the lowest first. A sixth bit says that more follow.
    """
    values = runs.copy()
    values[2:] -= runs[:-2]
    firsts = np.minimum(cuts[:-1, None] + np.arange(3), cuts[1:, None] - 1)
    values[firsts] = runs[firsts]

    lengths, sizes = np.ones(len(values), np.int8), np.maximum(values, ~values)
    for bits in range(4, int(sizes.max(initial=0)).bit_length(), 5):
        lengths += sizes >= 1 << bits
    starts = np.append(0, np.cumsum(lengths))
    text, places = np.empty(starts[-1], np.uint8), starts[:-1]
    while len(places):
        more = lengths > 1
        text[places] = (values & 31).astype(np.uint8) + more * np.uint8(32) + np.uint8(ord('0'))
        (longer,) = more.nonzero()
        places, values, lengths = places[longer] + 1, values[longer] >> 5, lengths[longer] - 1
    whole = text.tobytes()
    return [whole[start:end] for start, end in pairwise(starts[cuts].tolist())]
