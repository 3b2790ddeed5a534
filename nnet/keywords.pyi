# Written by .ci/write_keywords.py from the Options classes. Do not edit.
from pathlib import Path
from typing import Literal, TypedDict

class AdaptLmKeywords(TypedDict, total=False):
    text_weight: float
    text_order: int

class AlignKeywords(TypedDict, total=False):
    lexicon: str | Path | None
    channel: int
    allow_pipes: bool | None
    phones: str | Path | None
    scores: str | Path | None

class AmCopyKeywords(TypedDict, total=False):
    binary: bool
    srand: int
    nnet_config: str | Path
    learning_rate: float
    edits_config: str | Path
    edits: str
    scale: float
    batchnorm_test_mode: bool | None
    prepare_for_test: bool
    raw: bool
    set_raw_nnet: str | Path
    convert_repeated_to_block: bool

class ChainKeywords(TypedDict, total=False):
    l2_regularize: float
    leaky_hmm_coefficient: float
    xent_regularize: float
    out_of_range_regularize: float
    apply_deriv_weights: bool
    lwf_scale: float
    lwf_den_scale: float

class ComponentTestKeywords(TypedDict, total=False):
    device: str
    srand: int
    type: str
    num_components: int

class ComputeKeywords(TypedDict, total=False):
    frame_subsampling_factor: int
    acoustic_scale: float
    apply_exp: bool
    use_priors: bool
    node: str
    frames_per_chunk: int
    extra_left_context: int
    extra_right_context: int
    extra_left_context_initial: int
    extra_right_context_final: int
    online_ivector_period: int

class CopyKeywords(TypedDict, total=False):
    binary: bool
    srand: int
    nnet_config: str | Path
    learning_rate: float
    edits_config: str | Path
    edits: str
    scale: float
    batchnorm_test_mode: bool | None
    prepare_for_test: bool

class ExportKeywords(TypedDict, total=False):
    frame_subsampling_factor: int
    node: str
    embedding: bool | None
    streaming: bool
    precision: Literal["float32", "int8"]

class FinetuneKeywords(TypedDict, total=False):
    lexicon: str | Path | None
    channel: int
    allow_pipes: bool | None
    num_epochs: int
    repeats: int
    learning_rate: float
    max_param_change: float
    minibatch_frames: int
    held_back: float
    patience: int
    denominator: Literal["auto", "mixed", "lexicon", "transcripts", "loop"]
    xent_regularize: float
    dropout: float
    precision: Literal["float32", "tf32", "bf16"]
    srand: int
    general: str | Path | None
    interpolation: float | None
    keep_batchnorm_stats: bool
    penalty: float
    speed_perturbation: float
    volume_perturbation: float
    pauses: float
    adapt_lm: bool
    score: bool
    test: str | Path | list[str | Path] | tuple[str | Path, ...]
    grammar: str | Path | None
    checkpoint_interval: float
    restart: bool
    plot: bool

class InitKeywords(TypedDict, total=False):
    binary: bool
    srand: int

class OnePassKeywords(TypedDict, total=False):
    optimizer: Literal["kaldi", "sgd", "adam"]
    momentum: float
    max_param_change: float
    l2_regularize_factor: float
    backstitch_training_scale: float
    backstitch_training_interval: int
    batchnorm_stats_scale: float
    zero_component_stats: bool
    store_component_stats: bool
    min_deriv_time: int | None
    max_deriv_time: int | None
    max_deriv_time_relative: int | None
    weight_decay: float
    nesterov: bool
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    precision: Literal["float32", "tf32", "bf16"]
    binary: bool
    print_interval: int
    srand: int
    keep_batchnorm_stats: bool

class ProbKeywords(TypedDict, total=False):
    batchnorm_test_mode: bool
    dropout_test_mode: bool
    compute_accuracy: bool
    compute_per_dim_accuracy: bool

class ScoreKeywords(TypedDict, total=False):
    lexicon: str | Path | None
    channel: int
    allow_pipes: bool | None
    grammar: str | Path | None
    num_threads: int | None
    hypotheses: str | Path | None

class TrainKeywords(TypedDict, total=False):
    optimizer: Literal["kaldi", "sgd", "adam"]
    momentum: float
    max_param_change: float
    l2_regularize_factor: float
    backstitch_training_scale: float
    backstitch_training_interval: int
    batchnorm_stats_scale: float
    zero_component_stats: bool
    store_component_stats: bool
    min_deriv_time: int | None
    max_deriv_time: int | None
    max_deriv_time_relative: int | None
    weight_decay: float
    nesterov: bool
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    precision: Literal["float32", "tf32", "bf16"]
    targets_type: Literal["auto", "dense", "posterior", "names"]
    frames_per_chunk: int
    frame_subsampling_factor: int
    extra_left_context: int
    extra_right_context: int
    online_ivector_period: int
    shuffle_buffer_size: int
    num_epochs: int
    minibatch_size: int
    learning_rate: float | None
    final_learning_rate: float | None
    dropout_schedule: str
    average_last: int
    keep_best: bool
    patience: int
    keep_batchnorm_stats: bool | None
    stats_minibatches: int
    average_interval: int
    srand: int
    checkpoint_interval: float
    restart: bool
    plot: bool

class TranscribeKeywords(TypedDict, total=False):
    lexicon: str | Path | None
    channel: int
    allow_pipes: bool | None
    grammar: str | Path | None
    num_threads: int | None
