import ctypes

import torch

from tests.support.detectors import detector_config
from tests.support.runs import build


def test_openmp_may_not_drop_threads_that_a_convolution_waits_for(tmp_path):
    openmp = ctypes.CDLL(torch._C.__file__)
    openmp.omp_set_dynamic(1)  # As some builds of OpenCV do.
    build(tmp_path, detector_config(runner_type='ResilientRunner'))
    assert not openmp.omp_get_dynamic()
