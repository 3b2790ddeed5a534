"""Groups of flags that only tune Kaldi's internals. Programs pass them to `Flags.ignore`."""

_OPTIMIZATIONS = (
    "allocate-from-other",
    "allow-left-merge",
    "allow-right-merge",
    "backprop-in-place",
    "consolidate-model-update",
    "convert-addition",
    "extend-matrices",
    "initialize-undefined",
    "max-deriv-time",
    "max-deriv-time-relative",
    "memory-compression-level",
    "min-deriv-time",
    "move-sizing-commands",
    "optimize",
    "optimize-row-ops",
    "propagate-in-place",
    "remove-assignments",
    "snip-row-ops",
    "split-row-ops",
)

COMPUTATION_FLAGS = (
    *(f"optimization.{name}" for name in _OPTIMIZATIONS),
    "compiler.cache-capacity",
    "compiler.use-shortcut",
    "computation.debug",
    "debug-computation",
)
CUDA_FLAGS = ("cuda-cache-memory", "cuda-memory-proportion", "cuda-use-tensor-cores", "cuda-use-tf32-compute")
CACHE_FLAGS = ("read-cache", "write-cache", "binary-write-cache")
