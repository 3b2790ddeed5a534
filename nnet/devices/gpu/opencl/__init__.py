"""The `opencl` devices. Only this package imports pyopencl."""
