"""Run-length encodes predicted masks, which is most of the time that scoring them takes."""

import ctypes
from collections import UserList
from itertools import pairwise

import numpy as np
from hotcoco import mask as coco_mask

# numpy can search quickly only from an array's start.
_find_last = ctypes.CDLL(None).memrchr
_find_last.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_find_last.restype = ctypes.c_void_p


class EncodedMasks(UserList):
    """Not a list, so that MMEngine does not search each mask for tensors before the metric."""


def encode_masks(masks: np.ndarray) -> EncodedMasks:
    """COCO's RLE of each of N x H x W masks, byte for byte as pycocotools writes it.

    COCO's runs go down the columns. Transposing a mask to follow them is slow, so this finds where
    each row differs from the row above, and sorts those places into columns.
    """
    count, height, width = masks.shape
    masks = np.ascontiguousarray(masks if masks.dtype == bool else masks.astype(np.uint8), bool)
    pixels = height * width
    kind: np.typing.DTypeLike = np.int32 if count * (pixels + width) < 2**31 else np.int64
    owners, changes = _vertical_changes(masks)
    rows = changes.astype(kind) // width
    places = (changes.astype(kind) - rows * width) * height + rows
    places = np.sort((owners.astype(kind) * pixels + places)[places < pixels])
    # A run from the foot of one column into the head of the next has ended and begun at one place.
    twice = np.flatnonzero(places[1:] == places[:-1])
    places = np.delete(places, np.concatenate([twice, twice + 1]))

    ends = np.arange(1, count + 1, dtype=kind) * pixels
    lasts = np.searchsorted(places, ends)
    runs = np.diff(np.insert(places, lasts, ends), prepend=0).tolist()
    cuts, size = [0, *(lasts + np.arange(1, count + 1)).tolist()], [height, width]
    return EncodedMasks(
        coco_mask.fr_py_objects(dict(size=size, counts=runs[start:end]), height, width)
        for start, end in pairwise(cuts)
    )


def _vertical_changes(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mask number and flat index of each pixel unlike the one above. 0s surround a mask."""
    count, height, width = masks.shape
    pixels, address = height * width, masks.ctypes.data
    flat = masks.reshape(count, pixels)
    differs = np.empty(pixels + width + 8, bool)
    # Few pixels differ, so they are looked for eight at a time.
    words = differs[: len(differs) // 8 * 8].view(np.uint64)
    owners, tops, places, found = [], [], [np.empty(0, int)], [np.empty(0, np.uint64)]
    for number, mask in enumerate(flat):
        start = address + number * pixels
        if (last := _find_last(start, 1, pixels)) is None:
            continue
        top = int(mask.argmax()) // width * width
        band = mask[top : (last - start) // width * width + width]
        end = len(band) + width
        differs[:width], differs[len(band) : end] = band[:width], band[-width:]
        differs[end : end + 8] = False
        np.not_equal(band[width:], band[:-width], out=differs[width : len(band)])
        places.append((words[: (end + 7) // 8] != 0).nonzero()[0])
        found.append(words[places[-1]])
        owners.append(number)
        tops.append(top)
    counts = list(map(len, places[1:]))
    starts = 8 * np.concatenate(places) + np.repeat(np.array(tops, int), counts)
    changed = np.concatenate(found).view(bool).nonzero()[0]
    word = changed >> 3
    return np.repeat(np.array(owners, int), counts)[word], starts[word] + (changed & 7)
