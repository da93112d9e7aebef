"""What every rank of the tests imports."""

import mmdet.engine
import mmdet.evaluation
import mmdet.visualization  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import mmext.cli.predict
import mmext.mapping.run  # noqa: F401
import tests.support.detectors
import tests.support.faults  # noqa: F401
