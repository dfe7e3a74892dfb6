"""From a request to a Plan: host facts, release tables, choosing, pins and the lock file."""
