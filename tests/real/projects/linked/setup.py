from setuptools import setup

from provisioner.setuptools import BuildExtension, CUDAExtension

ARGS = {"nvcc": ["-rdc=true"]}

setup(
    name="linked",
    version="1",
    ext_modules=[CUDAExtension("linked", ["caller.cu", "callee.cu"], dlink=True, extra_compile_args=ARGS)],
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
)
