"""What a component promises about its propagate and backprop."""

from enum import IntFlag, auto


class Property(IntFlag):
    """Kaldi's flags, with Kaldi's values. The executor relies on them, and the test driver checks them."""

    SIMPLE = auto()  # row i of the output goes with row i of the input, whatever its index
    UPDATABLE = auto()
    PROPAGATE_IN_PLACE = auto()  # y may be x
    PROPAGATE_ADDS = auto()  # propagate adds to what y holds
    REORDERS_INDEXES = auto()  # it has its own `arrange`
    BACKPROP_ADDS = auto()  # backprop adds to what dx holds
    BACKPROP_NEEDS_INPUT = auto()
    BACKPROP_NEEDS_OUTPUT = auto()
    BACKPROP_IN_PLACE = auto()  # dx may be dy
    STORES_STATS = auto()
    INPUT_CONTIGUOUS = auto()  # x and dx must have no gaps between rows
    OUTPUT_CONTIGUOUS = auto()  # y and dy must have no gaps between rows
    USES_MEMO = auto()
    RANDOM = auto()


IN_PLACE = Property.PROPAGATE_IN_PLACE | Property.BACKPROP_IN_PLACE
