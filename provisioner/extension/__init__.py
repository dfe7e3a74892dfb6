"""Compiling Python extensions: what to build for, with which nvcc, and by which commands.

`provision wheel` runs this package under the Python that it builds for, where our dependencies are
not installed. So it imports only the standard library, and asks `service` for the rest.
"""
