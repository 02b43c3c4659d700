"""A stand-in for `torch.cuda`, so that the GPU engine's own code runs on CPU tensors.

It keeps what can make that code wrong: a graph replays recorded operations on fixed buffers and
spoils the outputs of others in its pool, a capture cannot read a value, and cuDNN's ReLU swallows
NaN. It says nothing of races between streams, or of speed.
"""

import contextlib
import functools
import weakref
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model import Detector
from model.gpu import transfers
from model.gpu.engine import GpuEngine

GIB = 2**30
_READS_A_VALUE = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh"}


class Recorder(TorchDispatchMode):
    """Lists the operations that run, and refuses those that a CUDA graph could not hold."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in _READS_A_VALUE, f"{operator} needs the host"
        step = functools.partial(operator, *args, **(kwargs or {}))
        result = step()
        if any(map(torch.is_tensor, tree_leaves(result))):
            self.steps.append((step, result))
        return result


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        self.pool, self.recorder = pool, Recorder()
        pool.add(self)
        self.recorder.__enter__()

    def capture_end(self):
        self.recorder.__exit__(None, None, None)

    def replay(self):
        for other in set(self.pool) - {self}:
            other.recorder.steps[-1][1].zero_()
        for step, buffers in self.recorder.steps:
            for buffer, value in zip(tree_leaves(buffers), tree_leaves(step()), strict=True):
                if buffer.data_ptr() != value.data_ptr():
                    buffer.copy_(value)


class Card:
    """Has `free` bytes. One image takes a GiB, and so does each graph."""

    def __init__(self, free):
        self.free = free
        self.graphs = weakref.WeakSet()
        self.captures = 0

    def new_graph(self):
        self.captures += 1
        self.graphs.add(graph := Graph())
        return graph


def cudnn_add_relu(x, weight, residual, alpha, bias, *layout, relu=lambda y: y.where(y > 0, 0)):
    y = F.conv2d(x.float(), weight.float(), bias.float(), *layout) + alpha * residual
    return relu(y).to(x.dtype)


@contextlib.contextmanager
def stand_in_cudnn(dispatch_key, add_relu=cudnn_add_relu):
    def relu(x, weight, *rest):
        return add_relu(x, weight, 0, 0, *rest)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution_add_relu", add_relu, dispatch_key)
        library.impl("cudnn_convolution_relu", relu, dispatch_key)
        yield


@contextlib.contextmanager
def simulated_card(free=30 * GIB, add_relu=cudnn_add_relu):
    """Inside, a `Detector` on the CPU runs the GPU engine."""
    card = Card(free)
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    stream.device = torch.device("cpu")

    def build_engine(self, precision):
        settings = {"device": self.device, "score_threshold": self.score_threshold}
        return GpuEngine(self.checkpoint, precision=precision, **settings)

    with (
        mock.patch.multiple(
            torch.cuda,
            Stream=lambda device=None: stream,
            current_stream=lambda: stream,
            stream=contextlib.nullcontext,
            Event=mock.create_autospec(torch.cuda.Event),
            CUDAGraph=card.new_graph,
            graph_pool_handle=weakref.WeakSet,
            mem_get_info=lambda: (card.free, card.free),
            memory_reserved=lambda: len(card.graphs) * GIB,
            memory_allocated=lambda: 0,
            max_memory_allocated=lambda: GIB,
            reset_peak_memory_stats=lambda: None,
        ),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.object(transfers, "_pinned", lambda x, dtype: torch.empty(x.shape, dtype=dtype)),
        mock.patch.object(Detector, "_build_engine", build_engine),
        stand_in_cudnn("CPU", add_relu),
    ):
        yield card
