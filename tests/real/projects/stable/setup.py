from setuptools import setup

from provisioner.setuptools import BuildExtension, CppExtension

TARGET = [("TORCH_TARGET_VERSION", "0x020a000000000000"), ("TORCH_STABLE_ONLY", None)]

setup(
    name="stable",
    version="1",
    ext_modules=[CppExtension("stable_ops", ["ops.cpp"], py_limited_api=True, define_macros=TARGET)],
    cmdclass={"build_ext": BuildExtension},
)
