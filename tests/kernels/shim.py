"""Runs the real launchers on CPU tensors, with g++ and shim.h standing in for CuPy and the GPU."""

import contextlib
import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernels.cuda import nms, roi_align, runtime

ORDERS = ("ascending", "descending", "shuffled")

_LAUNCHERS = {
    torch.ops.rayrcnn.grouped_nms.default: nms.grouped_nms,
    torch.ops.rayrcnn.multilevel_roi_align.default: roi_align.forward,
    torch.ops.rayrcnn.multilevel_roi_align_backward.default: roi_align.backward,
}


class _ToLaunchers(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _LAUNCHERS.get(operator, operator)(*args, **(kwargs or {}))


@contextlib.contextmanager
def emulated_cuda(order="shuffled", *, arch=900, edit=lambda source: source, blocks=slice(None)):
    """Inside, the operators run their CUDA source. `edit` changes it and `blocks` picks some."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")

    def compiled(kernel):
        library = _build(edit(kernel.source()), arch)
        return functools.partial(_run, library, kernel.name, order, blocks)

    with (
        mock.patch.object(runtime, "_compiled", compiled),
        mock.patch.object(runtime, "_current_stream", contextlib.nullcontext),
        _ToLaunchers(),
    ):
        yield


@functools.cache
def _build(source, arch):
    names = re.findall(r"__global__ void __launch_bounds__\(.+?\) (\w+)\(", source)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for header in ("cuda_fp16.h", "cuda_bf16.h"):
            (folder / header).touch()
        (folder / "kernels.cpp").write_text(source + "".join(f"EXPORT({n})\n" for n in names))
        flags = "-std=c++17 -O1 -shared -fPIC -ffp-contract=off -fno-strict-aliasing"
        # Misaligned vectors, overflowing offsets and NaN made an index are reported on stderr.
        checks = "-fsanitize=alignment,bounds,signed-integer-overflow,float-cast-overflow"
        command = f"g++ {flags} {checks} -U_FORTIFY_SOURCE -D__CUDA_ARCH__={arch} -I. kernels.cpp"
        shim = Path(__file__).with_name("shim.h")
        subprocess.run([*command.split(), "-include", shim, "-o", "k.so"], cwd=folder, check=True)
        return ctypes.CDLL(folder / "k.so")


def _run(library, name, order, blocks, grid, block, args):
    """What calling a RawKernel does, but it checks the arguments against the C signature."""
    describe = library[f"describe_{name}"]
    describe.restype = ctypes.POINTER(ctypes.c_int)
    expected = [(chr(code % 256), code // 256) for code in itertools.takewhile(bool, describe())]
    assert [(arg.dtype.kind, arg.nbytes) for arg in args] == expected
    values = [np.array(arg) for arg in args]
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))

    random = np.random.default_rng(0)
    arrange = {"ascending": np.array, "descending": np.flip, "shuffled": random.permutation}[order]
    (block_count,), (threads,) = grid, block
    for index in arrange(np.arange(block_count)[blocks]):
        turns = arrange(np.arange(threads // 32))[:, None] * 32 + arrange(np.arange(32))
        turns = turns.astype(np.int32)
        finished = library[f"run_{name}"](int(index), threads, turns.ctypes, pointers)
        assert finished, f"{name}: the threads of a block met different barriers"
