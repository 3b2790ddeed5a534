from .preconditioner import Preconditioner as Preconditioner
from .schedules import DropoutSchedule as DropoutSchedule
from .schedules import exponential_decay as exponential_decay
from .sgd import Sgd as Sgd
