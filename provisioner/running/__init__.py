"""The processes of a build: their output, their ending, their turns, and the socket between them."""
