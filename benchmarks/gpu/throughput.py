"""Images per second: the detector, its stages, torchvision's model, and a training step."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection.image_list import ImageList

from benchmarks import train_step
from benchmarks.gpu.bench import Bench, show
from model import Detector, ImageBatch
from model.gpu.engine import GpuEngine
from model.speedups.fusion import apply_batch_norm_folding
from pipeline.detection.detecting import DetectStage
from pipeline.detection.preprocessing import PreprocessStage


def detector(bench: Bench) -> None:
    start = time.perf_counter()
    bench.detector(bench.sample(1)[0])
    show("start-up and first image", time.perf_counter() - start, "s")
    rate = _our_rate(bench, bench.detector.stream)
    settings = f"{bench.detector.precision}, batch {bench.detector.batch_size}"
    show(f"host memory to boxes, {settings}", rate, "images/s", "target 800 on an H100")
    used, peak = rate * _flops_per_image(bench), _peak_flops(bench)
    show("  arithmetic", used / 1e12, "TFLOP/s", f"{used / peak:.0%} of a large matrix product")
    if bench.on_gpu:
        show("  memory held", torch.cuda.memory_reserved() / 2**30, "GiB")
        for name, precision, fuse in (("unfused", "fp16", False), ("bf16", "bf16", True)):
            options = {"device": bench.detector.device, "score_threshold": 0.05}
            engine = GpuEngine(bench.checkpoint, precision=precision, fuse=fuse, **options)
            show(f"  {name}", _our_rate(bench, engine.stream, engine.dtype), "images/s")

    for name, photos in (("the same photos", bench.alike), ("all shapes", bench.photos)):
        staged = _staged_rate(bench, bench.detector, photos)
        remark = f"{staged / rate:.0%} of the detector (target 85%)"
        show(f"JPEG bytes to Arrow rows, {name}", staged, "images/s", remark)

    stock = _stock_rate(bench)
    show("torchvision, stock", stock, "images/s", f"we are {rate / stock:.1f}x (target 5x)")
    best = _best_rate(bench)
    show("torchvision at its best", best, "images/s", f"we are {rate / best:.1f}x (target 2x)")


def training(bench: Bench) -> None:
    preset, batch_size = bench.checkpoint.preset.name, min(8, bench.images)
    size = bench.transform.resized(*bench.sample(1)[0].shape[:2])
    steps = 1 + int(bench.seconds)
    rates = train_step.measure(bench.device, preset, *size, batch_size, steps, bench.on_gpu)
    for name, rate in rates.items():
        remark = "" if name == "rayrcnn" else f"we are {rates['rayrcnn'] / rate:.1f}x"
        show(f"{name}, batch {batch_size}", rate, "images/s", remark)


@contextmanager
def _like_an_actor(bench: Bench) -> Iterator[None]:
    """A GPU's detector gets one core for its copies, and each image one for its resizing."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if bench.on_gpu else threads)
    yield
    torch.set_num_threads(threads)


def _our_rate(
    bench: Bench,
    stream: Callable[[Iterable[ImageBatch]], Iterator[object]],
    dtype: torch.dtype | None = None,
) -> float:
    images = bench.sample(bench.detector.batch_size)
    batches = [bench.transform.batch(images, dtype or bench.detector.input_dtype)]
    batches *= 32 if bench.on_gpu else 1
    with _like_an_actor(bench):
        return len(images) * len(batches) / bench.time(lambda: list(stream(batches)))


def _staged_rate(bench: Bench, detector: Detector, photos: list[Path]) -> float:
    """Threads of one process stand in for Ray's actors."""
    size, count = (48, 24) if bench.on_gpu else (len(photos), 1)
    files = cycle([path.read_bytes() for path in photos])
    tasks = [pa.table({"bytes": list(islice(files, size))}) for _ in range(count)]
    sizes = bench.transform.min_size, bench.transform.max_size
    preprocess = PreprocessStage(*sizes, device=bench.device, threads=os.cpu_count() or 1)
    detect = DetectStage(detector)
    with _like_an_actor(bench), ThreadPoolExecutor(1) as feeder, ThreadPoolExecutor(2) as runners:

        def run() -> None:
            prepared = (feeder.submit(preprocess, task) for task in tasks)
            list(runners.map(lambda rows: detect(rows.result()), prepared))

        return size * count / bench.time(run)


def _stock_rate(bench: Bench) -> float:
    model = bench.torchvision()
    images = [torch.from_numpy(each).permute(2, 0, 1) for each in bench.sample(bench.images)]

    @torch.inference_mode()
    def run() -> None:
        _to_host(model([image.to(bench.device) / 255 for image in images]))

    return len(images) / bench.time(run)


def _best_rate(bench: Bench) -> float:
    """fp16, channels-last, folded, tuned and compiled, at its best batch, on pixels like ours."""
    model, dtype = bench.torchvision(), torch.float16 if bench.on_gpu else torch.float32
    apply_batch_norm_folding(model)
    for part in (model.backbone, model.rpn.head, model.roi_heads.box_head):
        part.to(dtype, memory_format=torch.channels_last)
    sizes = (max(1, bench.images // 2), bench.images, 2 * bench.images)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        rate, size = max((_tuned_rate(bench, model, size, dtype), size) for size in sizes)
        if bench.compile:
            model.backbone.compile(dynamic=False)
            rate = max(rate, _tuned_rate(bench, model, size, dtype))
    return rate


def _tuned_rate(bench: Bench, model: nn.Module, size: int, dtype: torch.dtype) -> float:
    batch = bench.transform.batch(bench.sample(size), dtype)
    pixels = batch.pixels.pin_memory() if bench.on_gpu else batch.pixels
    sizes, originals = (list(map(tuple, part.tolist())) for part in batch[1:])

    @torch.no_grad()
    @torch.autocast("cuda", enabled=bench.on_gpu)
    def run() -> None:
        images = ImageList(pixels.to(bench.device, non_blocking=True).permute(0, 3, 1, 2), sizes)
        maps = model.backbone(images.tensors)
        found, _ = model.roi_heads(maps, model.rpn(images, maps)[0], sizes)
        _to_host(model.transform.postprocess(found, sizes, originals))

    return size / bench.time(run)


def _to_host(found: list[dict[str, torch.Tensor]]) -> None:
    for key in found[0]:
        torch.cat([each[key] for each in found]).cpu()


def _flops_per_image(bench: Bench) -> int:
    model = bench.checkpoint.build().requires_grad_(False).to("meta")
    with FlopCounterMode(display=False) as counter:
        model.detect(bench.transform.batch(bench.sample(1)).to("meta"))
    return counter.get_total_flops()


def _peak_flops(bench: Bench) -> float:
    side = 8192 if bench.on_gpu else 1024
    matrix = torch.randn(side, side, device=bench.device, dtype=bench.detector.input_dtype)
    return 2 * side**3 / bench.time(lambda: matrix @ matrix)
