project('fit_line', 'cpp')
executable('fit_line', 'fit_line.cpp', dependencies: dependency('libtorch', method: 'pkg-config'), install: true)
