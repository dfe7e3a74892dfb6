from setuptools import setup

from provisioner.setuptools import BuildExtension, CUDAExtension

setup(
    version="0.1.0",
    ext_modules=[CUDAExtension("squareplus._C", ["csrc/cpu.cpp", "csrc/cuda.cu"], py_limited_api=True)],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
