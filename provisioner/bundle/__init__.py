"""A folder that runs anywhere: programs, and the libraries that they load."""
