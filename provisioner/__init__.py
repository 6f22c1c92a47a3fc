"""Build PyTorch CUDA extensions, with a toolchain that agrees."""

__version__ = "0.3.0"
