"""BuildFlags, and its renderings for each build system."""
