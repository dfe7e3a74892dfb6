"""Not torch: this puts libtorch-provisioner's stand-in in its place, for the length of a build."""

from provisioner.extension.standin import install

install()
