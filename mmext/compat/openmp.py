"""Keeps training on several CPU threads from hanging on a busy machine."""

import ctypes
from contextlib import suppress

import cv2  # noqa: F401  (Its import is what must be undone.)
import torch


def use_whole_teams() -> None:
    """OpenCV, where it is built on OpenMP, lets that use fewer threads when the cores are busy.

    oneDNN's convolutions then wait for ever, in the backward pass, for a thread that never comes.
    """
    with suppress(AttributeError):  # A torch without OpenMP.
        ctypes.CDLL(torch._C.__file__).omp_set_dynamic(0)
