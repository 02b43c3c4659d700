import contextlib

import pytest

from tests.kernels.shim import ORDERS, emulated_cuda
from tests.support.gpu import CUDA


@pytest.fixture(params=["cpu", *ORDERS, CUDA])
def device(request, capfd):
    """Where tensors go: the CPU path, the CUDA source emulated in each thread order, or a GPU."""
    emulated = request.param in ORDERS
    arch = 800 if request.param == "descending" else 900  # each has its own atomics
    with emulated_cuda(request.param, arch=arch) if emulated else contextlib.nullcontext():
        yield "cpu" if emulated else request.param
    assert "runtime error" not in capfd.readouterr().err
