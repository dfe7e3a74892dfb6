from setuptools import setup

from provisioner.setuptools import BuildExtension, CppExtension

setup(
    name="standalone",
    version="1",
    ext_modules=[CppExtension("standalone", ["standalone.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
