"""Which packages are provision's to choose, and what a package is called in conda and on PyPI."""

import re

from provisioner.resolve.tables import table
from provisioner.rules.modules import is_standard
from provisioner.rules.versions import Version

_TORCH = r"torch|pytorch|torchvision|torchaudio|triton|pytorch-triton|python|pip|setuptools|wheel|ninja|cuda-toolkit"
_CUDA_LIBRARIES = "cublas|cudnn|cufft|cufile|curand|cusolver|cusparse|cusparselt|nccl|nvjitlink|nvtx|nvshmem|nvvm"
_OURS = {
    "pypi": re.compile(rf"{_TORCH}|nvidia-(?:{_CUDA_LIBRARIES}|cuda-[a-z-]+?)(?:-cu[0-9]+)?|nvidia-pyindex"),
    "conda": re.compile(
        rf"{_TORCH}|pytorch-(?:cpu|gpu|cuda|mutex)|libtorch|torchtriton|cpuonly|python_abi|ccache"
        rf"|cuda|cuda[0-9]+|cuda-(?!python).*|cudatoolkit.*|nvcc.*|nsight-.*|gds-tools"
        rf"|(?:lib)?(?:{_CUDA_LIBRARIES}|npp|nvjpeg|nvfatbin)(?:-dev|-static)?"
        r"|(?:gcc|gxx|binutils|sysroot|kernel-headers|ld)(?:_.*)?|(?:c-|cxx-)compiler|compilers|lib(?:gcc|stdcxx|gomp).*"
        r"|vs20[0-9]{2}.*|vc|vc14.*|ucrt|_.*|mkl.*|blas|(?:intel|llvm)-openmp"
    ),
}
# The index has these names only to tell people that they meant another.
MISNAMED = {"sklearn": "scikit-learn", "skimage": "scikit-image", "cv2": "opencv-python", "pil": "pillow"}
_ALSO_ON_PYPI = {"opencv": "opencv-python", "py-opencv": "opencv-python"}


def is_ours(name: str, kind: str) -> bool:
    return bool(_OURS[kind].fullmatch(name))


def is_part_of_python(name: str, python: Version) -> bool:
    """Such as argparse and typing, whose packages on PyPI are old copies that hide Python's own."""
    return is_standard(name, python) or name == "pkg-resources"


def pypi_name(conda: str) -> str:
    """Empty for a conda package that is not the Python package of its name."""
    names = table("pypi_names")
    renamed = _ALSO_ON_PYPI | names["renamed"]
    return "" if conda in names["not_python"] else re.sub(r"[_.]+", "-", renamed.get(conda, conda))
