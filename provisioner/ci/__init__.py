"""Warming, keying and mirroring the cache for a matrix of builds."""
