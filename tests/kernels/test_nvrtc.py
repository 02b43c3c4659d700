"""NVRTC needs no GPU to build the kernels and to report what they use."""

import re

import pytest
import torch

from kernels.cuda.runtime import C_TYPES, OPTIONS, Kernel

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
pathfinder = pytest.importorskip("cuda.pathfinder")

VARIANTS = [
    *(Kernel("nms.cu", "", dtype) for dtype in (torch.float32, torch.float64)),
    *(Kernel("roi_align.cu", "", d, lanes) for d in C_TYPES for lanes in (1, 16 // d.itemsize)),
]


def build(kernel, arch):
    """The log and the PTX, under our options and those that CuPy adds."""
    headers = pathfinder.find_nvidia_header_directory("cudart")
    cupys = ("-ftz=true", "--device-as-default-execution-space", f"-I{headers}", f"-arch={arch}")
    options = [option.encode() for option in (*OPTIONS, *cupys, "--ptxas-options=-v")]
    options.append(b"--no-cache")  # a cached build reports nothing
    _, program = nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode().rstrip("\0"), ptx.decode()


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", VARIANTS, ids=lambda k: f"{k.file}-{k.dtype}-{k.lanes}")
def test_builds_without_spills(kernel, arch):
    log, ptx = build(kernel, arch)
    used = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert used and set(used) == {"0"}, log
    assert "warning" not in log
    if kernel.file == "nms.cu":
        assert "fma." not in ptx
    if kernel.lanes >= 4:
        assert re.search(r"ld\.global(\.nc)?\.v4\.[bfu]32", ptx)
        assert bool(re.search(r"(atom|red)\.global\S*\.v4\.f32", ptx)) == (arch == "sm_90")
