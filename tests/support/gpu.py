"""Tests that need a GPU skip without one. `pytest -m gpu` selects them."""

import pytest
import torch

_MARKS = (pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
CUDA = pytest.param("cuda", marks=_MARKS)


def needs_gpu(test):
    return _MARKS[0](_MARKS[1](test))
