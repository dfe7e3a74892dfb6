"""The lock file, and making one."""
