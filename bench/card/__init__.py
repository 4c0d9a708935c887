"""One offline command that tests, times and tunes the kernels on a GPU that is only borrowed."""
