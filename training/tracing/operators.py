"""Maps PyTorch operators to ONNX names. The tracer decomposes any operator that is not listed."""

from collections.abc import Mapping
from typing import Final

_TORCH_NAMES: Final = {
    "Conv": "conv1d conv2d conv3d",
    "ConvTranspose": "conv_transpose1d conv_transpose2d conv_transpose3d",
    "Gemm": "linear addmm baddbmm",
    "MatMul": "matmul mm bmm mv dot",
    "Attention": "scaled_dot_product_attention",
    "LSTM": "lstm",
    "GRU": "gru",
    "RNN": "rnn_tanh rnn_relu",
    "Relu": "relu",
    "Clip": "relu6 hardtanh clamp clamp_min clamp_max",
    "LeakyRelu": "leaky_relu",
    "PRelu": "prelu",
    "HardSigmoid": "hardsigmoid",
    "HardSwish": "hardswish",
    "Swish": "silu glu",
    "Softmax": "softmax _softmax",
    "LogSoftmax": "log_softmax _log_softmax",
    "BatchNormalization": "batch_norm",
    "LayerNormalization": "layer_norm",
    "GroupNormalization": "group_norm",
    "InstanceNormalization": "instance_norm",
    "RMSNormalization": "rms_norm",
    "MaxPool": "max_pool1d max_pool2d max_pool3d",
    "AveragePool": "avg_pool1d avg_pool2d avg_pool3d",
    "GlobalMaxPool": "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
    "GlobalAveragePool": "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    "ReduceMean": "mean",
    "ReduceSum": "sum",
    "ReduceMax": "amax max",
    "ReduceMin": "amin min",
    "ReduceL2": "linalg_vector_norm std",
    "ReduceSumSquare": "var",
    "ReduceLogSumExp": "logsumexp",
    "Sub": "sub rsub",
    "Max": "maximum",
    "Min": "minimum",
    "Sqrt": "sqrt rsqrt",
    "Log": "log log1p",
    "Where": "where masked_fill",
    "Equal": "eq ne",
    "Less": "lt le",
    "Greater": "gt ge",
    "Trilu": "tril triu",
    "Resize": "upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d",
    "Transpose": "transpose permute t channel_shuffle",
    "Concat": "cat stack roll",
    "Split": "split split_with_sizes chunk unbind",
    "Slice": "slice select narrow flip unfold im2col",
    "Pad": "pad constant_pad_nd",
    "Gather": "gather index index_select embedding",
    "Tile": "repeat",
    "DepthToSpace": "pixel_shuffle",
    "SpaceToDepth": "pixel_unshuffle",
    "ScatterND": "copy index_put scatter",
    "Reshape": "view _unsafe_view reshape flatten unflatten squeeze unsqueeze expand",
    "Identity": "alias detach clone contiguous to _to_copy dropout feature_dropout",
}
_SAME_NAMES: Final = (
    "Sigmoid Tanh Gelu Erf Elu Celu Selu Mish Softplus Add Mul Div Neg Abs Sign Pow Exp Sin Cos "
    "Reciprocal Floor Ceil Round ArgMax ArgMin CumSum TopK"
)

ONNX_NAMES: Final[Mapping[str, str]] = {
    **{name: op for op, names in _TORCH_NAMES.items() for name in names.split()},
    **{op.lower(): op for op in _SAME_NAMES.split()},
}

SHAPE_PRESERVING_OPERATORS: Final = frozenset(
    {"relu", "relu6", "hardtanh", "silu", "sigmoid", "hardswish", "hardsigmoid", "gelu"}
    | {"batch_norm", "layer_norm"}
)
"""Common operators whose output has the input's shape, so their slow meta kernels are skipped."""
