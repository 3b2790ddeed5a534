"""The LLVM IR of each command of the `cpu` device."""
