"""The `cuda` devices. Only this package imports cupy."""
