"""Compile a kernel with CuPy and launch it on torch's memory and torch's current stream."""

import contextlib
import functools
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A fused multiply-add rounds once where the CPU rounds twice, which would move an IoU across the
# threshold or a sample off the map. The kernels call fma() where they want one.
OPTIONS = ("--std=c++17", "--fmad=false")

C_TYPES = {
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}


class Kernel(NamedTuple):
    """One variant of a `__global__` function."""

    file: str
    name: str
    dtype: torch.dtype
    lanes: int = 1  # elements in one load

    def source(self) -> str:
        return (
            "#include <cuda_bf16.h>\n"
            "#include <cuda_fp16.h>\n"
            f"using Scalar = {C_TYPES[self.dtype]};\n"
            f"using Real = {C_TYPES[real_type(self.dtype)]};\n"
            f"[[maybe_unused]] constexpr int kLanes = {self.lanes};\n"
            f'#line 1 "{self.file}"\n'
        ) + (files("kernels.cuda") / self.file).read_text("utf-8")


def real_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel computes on values stored as `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def launch(kernel: Kernel, blocks: int, threads: int, *args: Any) -> None:
    """Queue `kernel` without waiting. CuPy checks no argument, so each has an explicit C type."""
    if blocks == 0:
        return
    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    packed = tuple(np.uintp(arg.data_ptr()) if isinstance(arg, Tensor) else arg for arg in args)
    with _current_stream(device):
        _compiled(kernel)((blocks,), (threads,), packed)


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, copied if need be so that it is contiguous and fit for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    import cupy

    return cupy.RawKernel(kernel.source(), kernel.name, options=OPTIONS)


class _StreamHandle:
    """The CUDA stream protocol, which older versions of torch's streams lack."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._handle = stream.cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@contextlib.contextmanager
def _current_stream(device: torch.device) -> Iterator[None]:
    """Looked up at every launch: on any other stream, a CUDA graph would miss the kernel."""
    import cupy

    with torch.cuda.device(device), cupy.cuda.Device(device.index):
        handle = _StreamHandle(torch.cuda.current_stream(device))
        with cupy.cuda.Stream.from_external(handle):
            yield
