"""Which family defines each of Kaldi's components, so that a short program loads only those that it needs."""

_FAMILIES = {
    "activation": ("LogSoftmax", "RectifiedLinear", "Sigmoid", "Softmax", "Tanh"),
    "affine": ("Affine", "FixedAffine", "Linear", "NaturalGradientAffine", "Tdnn"),
    "attention": ("RestrictedAttention",),
    "block_affine": ("BlockAffine", "NaturalGradientRepeatedAffine", "RepeatedAffine"),
    "clipping": ("BackpropTruncation", "ClipGradient", "NoOp"),
    "columns": ("ElementwiseProduct", "Permute", "Pnorm", "SumBlock", "SumGroup"),
    "composite": ("Composite",),
    "constant": ("Constant", "ConstantFunction"),
    "convolution": ("TimeHeightConvolution",),
    "distribute": ("Distribute",),
    "dropout": ("Dropout", "DropoutMask", "GeneralDropout", "SpecAugmentTimeMask"),
    "gru": ("GruNonlinearity", "OutputGruNonlinearity"),
    "lstm": ("LstmNonlinearity",),
    "normalization": ("BatchNorm", "Normalize"),
    "patches": ("Convolution", "Maxpooling"),
    "per_element": (
        "FixedBias",
        "FixedScale",
        "NaturalGradientPerElementScale",
        "PerElementOffset",
        "PerElementScale",
        "ScaleAndOffset",
    ),
    "statistics": ("StatisticsExtraction", "StatisticsPooling"),
}

MODULES = {
    f"{name}Component": f"nnet.components.families.{family}" for family, names in _FAMILIES.items() for name in names
}
