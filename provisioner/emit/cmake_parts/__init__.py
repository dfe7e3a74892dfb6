"""The parts of our CMake package. `emit.cmake` joins them into one file."""
