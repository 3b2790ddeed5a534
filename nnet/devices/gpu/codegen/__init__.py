"""The source of each GPU program, in the C that CUDA and OpenCL share."""
