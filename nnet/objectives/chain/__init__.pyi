from .denominator import DenominatorGraph as DenominatorGraph
from .objective import ChainObjective as ChainObjective
from .options import ChainOptions as ChainOptions
from .supervision import ChainSupervision as ChainSupervision
