"""The same bytes on every machine: locking, warming, keying and mirroring a matrix of builds."""
