"""Which device and number type the network runs in."""

import torch

from model.presets import PRECISIONS

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.float32,
}


def choose_device(device: str | torch.device = "auto") -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"unknown device {device!r}; choose from auto, cpu, cuda")
    chosen = torch.device(device)
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {chosen} was asked for, but torch sees no such GPU")
    return chosen


def choose_precision(precision: str, device: str | torch.device = "auto") -> str:
    """Resolve `auto` to half precision where this machine's hardware is fast at it."""
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    if precision == "int8" and choose_device(device).type == "cuda":
        raise ValueError("int8 runs only on CPUs; on a GPU use --precision auto")
    if precision != "auto":
        return precision
    if device == "cuda" or choose_device(device).type == "cuda":  # it may be another machine's
        return "fp16"  # as fast as bf16, with three more bits; an overflow is caught and redone
    # oneDNN also takes bf16 on plain AVX-512, where it is emulated and slower than fp32.
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16" if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else "fp32"


def input_dtype(precision: str) -> torch.dtype:
    """The type of the pixels, and of the activations between layers."""
    return DTYPES[precision]
