"""Compilers and their launchers, nvcc and its command line, and GPU architectures."""
