"""Kaldi's components, by their Kaldi names (`from nnet.components import AffineComponent`), and the parts of one.

The files here are the contract. Those in `families` are built on it, and load on first use.
"""

from typing import TYPE_CHECKING

from nnet.components.config_keys import config_key
from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.contract.base import Component, component_types, find_type
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.protocols import ExportsItself, RunningStatistics
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.fields import BOOL, FLOAT, INT, INTS, MATRIX, VECTOR, field, parameter
from nnet.components.options import Options

__all__ = [
    "BOOL",
    "FLOAT",
    "INT",
    "INTS",
    "MATRIX",
    "VECTOR",
    "AffineComponent",
    "BackpropTruncationComponent",
    "BatchNormComponent",
    "BlockAffineComponent",
    "Call",
    "ClipGradientComponent",
    "Component",
    "CompositeComponent",
    "ConstantComponent",
    "ConstantFunctionComponent",
    "ConvolutionComponent",
    "DistributeComponent",
    "DropoutComponent",
    "DropoutMaskComponent",
    "ElementwiseProductComponent",
    "ExportsItself",
    "FixedAffineComponent",
    "FixedBiasComponent",
    "FixedScaleComponent",
    "GeneralDropoutComponent",
    "GruNonlinearityComponent",
    "LinearComponent",
    "LogSoftmaxComponent",
    "LstmNonlinearityComponent",
    "MaxpoolingComponent",
    "NaturalGradientAffineComponent",
    "NaturalGradientPerElementScaleComponent",
    "NaturalGradientRepeatedAffineComponent",
    "NoOpComponent",
    "NormalizeComponent",
    "Options",
    "OutputGruNonlinearityComponent",
    "PerElementOffsetComponent",
    "PerElementScaleComponent",
    "PermuteComponent",
    "PnormComponent",
    "Property",
    "ReadsOffsets",
    "RectifiedLinearComponent",
    "RepeatedAffineComponent",
    "RestrictedAttentionComponent",
    "RunningStatistics",
    "ScaleAndOffsetComponent",
    "SigmoidComponent",
    "SoftmaxComponent",
    "SpecAugmentTimeMaskComponent",
    "StatisticsExtractionComponent",
    "StatisticsPoolingComponent",
    "SumBlockComponent",
    "SumGroupComponent",
    "TanhComponent",
    "TdnnComponent",
    "TimeHeightConvolutionComponent",
    "UpdatableComponent",
    "component_types",
    "config_key",
    "field",
    "parameter",
]

if TYPE_CHECKING:
    from nnet.components.families.activation import (
        LogSoftmaxComponent,
        RectifiedLinearComponent,
        SigmoidComponent,
        SoftmaxComponent,
        TanhComponent,
    )
    from nnet.components.families.affine import (
        AffineComponent,
        FixedAffineComponent,
        LinearComponent,
        NaturalGradientAffineComponent,
        TdnnComponent,
    )
    from nnet.components.families.attention import RestrictedAttentionComponent
    from nnet.components.families.block_affine import (
        BlockAffineComponent,
        NaturalGradientRepeatedAffineComponent,
        RepeatedAffineComponent,
    )
    from nnet.components.families.clipping import BackpropTruncationComponent, ClipGradientComponent, NoOpComponent
    from nnet.components.families.columns import (
        ElementwiseProductComponent,
        PermuteComponent,
        PnormComponent,
        SumBlockComponent,
        SumGroupComponent,
    )
    from nnet.components.families.composite import CompositeComponent
    from nnet.components.families.constant import ConstantComponent, ConstantFunctionComponent
    from nnet.components.families.convolution import TimeHeightConvolutionComponent
    from nnet.components.families.distribute import DistributeComponent
    from nnet.components.families.dropout import (
        DropoutComponent,
        DropoutMaskComponent,
        GeneralDropoutComponent,
        SpecAugmentTimeMaskComponent,
    )
    from nnet.components.families.gru import GruNonlinearityComponent, OutputGruNonlinearityComponent
    from nnet.components.families.lstm import LstmNonlinearityComponent
    from nnet.components.families.normalization import BatchNormComponent, NormalizeComponent
    from nnet.components.families.patches import ConvolutionComponent, MaxpoolingComponent
    from nnet.components.families.per_element import (
        FixedBiasComponent,
        FixedScaleComponent,
        NaturalGradientPerElementScaleComponent,
        PerElementOffsetComponent,
        PerElementScaleComponent,
        ScaleAndOffsetComponent,
    )
    from nnet.components.families.statistics import StatisticsExtractionComponent, StatisticsPoolingComponent
else:

    def __getattr__(name: str) -> type[Component]:
        if name.endswith("Component"):
            return find_type(name, AttributeError)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *component_types()})
