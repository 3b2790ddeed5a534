"""The options of the programs that make and edit model files, and of nnet-component-test."""

from __future__ import annotations

from nnet.options import InputName, Options, Seed, option


class InitOptions(Options):
    binary: bool = option(True, "write in binary")
    srand: Seed = option(0, "the seed of any new parameters")


class CopyOptions(InitOptions):
    nnet_config: InputName = option("", "config lines or xconfig layers to add first")
    learning_rate: float = option(-1.0, "if not negative, set every learning rate to this times its factor")
    edits_config: InputName = option("", "a file of edit directives; see docs/programs.md")
    edits: str = option("", "edit directives, separated by semicolons")
    scale: float = option(1.0, "multiply the parameters by this")
    batchnorm_test_mode: bool | None = option(None, "set or clear the test mode of every batch-norm")
    prepare_for_test: bool = option(False, "put dropout and batch-norm in test mode, and merge affine components")


class AmCopyOptions(CopyOptions):
    raw: bool = option(False, "write only the network")
    set_raw_nnet: InputName = option("", "first replace the network by this one")
    convert_repeated_to_block: bool = option(False, "turn each RepeatedAffineComponent into a BlockAffineComponent")


class ComponentTestOptions(Options):
    device: str = option("", "only this device: cpu, cuda[:N] or opencl[:N]")
    srand: Seed = option(0, "the seed")
    type: str = option("", "only this type, such as TdnnComponent or Tdnn")
    num_components: int = option(200, "how many to draw, from each type in turn", at_least=1)
