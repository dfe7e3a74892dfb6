"""From a request to a Plan: the host's facts, release tables, choosing and pins."""
