"""What this distribution calls itself."""

DISTRIBUTION = "libtorch-provisioner"
VERSION = "0.2.0"
# What the processes of one build tell each other: see extension/context.py.
CONTEXT_VARIABLE = "_PROVISION_BUILD"
