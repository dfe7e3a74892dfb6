"""What this distribution calls itself."""

DISTRIBUTION = "libtorch-provisioner"
VERSION = "0.1.0"
