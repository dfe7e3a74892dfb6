# make takes the flags as shell text, which is how pkg-config quotes them.
CXXFLAGS += -O1 $(shell pkg-config --cflags libtorch)
LDLIBS += $(shell pkg-config --libs libtorch)

fit_line: fit_line.cpp
