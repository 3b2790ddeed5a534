"""What the `cuda` and `opencl` devices share: their kernels' source, and all their logic but the driver calls."""
