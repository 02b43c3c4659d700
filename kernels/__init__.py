"""NMS and RoIAlign as torch operators: CuPy kernels on CUDA, library routines on the CPU."""

from kernels.operators import grouped_nms, multilevel_roi_align
from kernels.wrappers import batched_nms, nms, roi_align

__all__ = ["batched_nms", "grouped_nms", "multilevel_roi_align", "nms", "roi_align"]
