"""Build torch extensions with setuptools, with no torch and no CUDA toolkit installed.

The names and their arguments are those of `torch.utils.cpp_extension`.
"""

from provisioner.extension.inside.classes import CppExtension, CUDAExtension, include_paths, library_paths
from provisioner.extension.inside.command import BuildExtension

__all__ = ["BuildExtension", "CUDAExtension", "CppExtension", "include_paths", "library_paths"]
