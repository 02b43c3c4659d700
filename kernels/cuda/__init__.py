"""The operators on CUDA tensors: kernel sources, each beside its launcher."""
