"""Packages whose libraries register operators: which wheel, which of its libraries, and what a model calls."""
