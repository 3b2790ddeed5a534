"""Bounds on input, far above real use, so that a damaged file is refused before it exhausts the machine."""

MAX_NESTING = 100  # brackets in a descriptor
MAX_TERMS = 10_000  # references to nodes in one descriptor
MAX_DIM = 1 << 24  # columns of a matrix; a float32 counts exactly up to here
MAX_CONTEXT = 100_000  # frames in one offset, period or context
MAX_X = 30_000  # magnitude of the extra index x
MAX_ELEMENTS = 1 << 31  # numbers in one matrix
MAX_PARAMETERS = 1 << 29  # random numbers that one config line may ask for
MAX_PLAN_INDEXES = 1 << 26  # indexes that one node may look at while a computation is planned
MAX_TOKEN = 4096  # bytes in a key or token
MAX_TEXT = 1 << 30  # bytes in a config file, a line, or one matrix written as text
MAX_MODULUS = 1000  # frames after which a network's Round and Switch expressions repeat
MAX_INLINE = 1 << 21  # numbers that an xconfig layer computes and writes into its config line
