"""Explain what will load, from where, and what is wrong. Nothing that is examined is run."""
