"""The supported operators by ONNX name, with the operation count of each."""

from collections.abc import Mapping
from typing import Final, NamedTuple

from rangeline.costmodel.graph.layers import LayerKind


class VectorWork(NamedTuple):
    """The layer kind and the per-element cost of an operator on the vector unit."""

    kind: LayerKind
    operations: int
    """Number of additions, multiplications and comparisons per element."""
    per_input: bool = False
    """Whether input elements are counted, as in a reduction, instead of output elements."""


def _map_operators(work: VectorWork, names: str) -> dict[str, VectorWork]:
    """Map each of the space-separated operator `names` to `work`."""
    return dict.fromkeys(names.split(), work)


# A nonlinear function, such as exp or sqrt, counts as a table lookup with interpolation.
_NONLINEAR: Final = 4
GATE_OPERATIONS: Final = _NONLINEAR + 2
"""Operations per recurrent gate element: the nonlinearity and its part of the state update."""

VECTOR_OPERATORS: Final[Mapping[str, VectorWork]] = {
    **_map_operators(VectorWork("activation", 1), "Relu ThresholdedRelu"),
    **_map_operators(VectorWork("activation", 2), "Clip LeakyRelu PRelu Shrink"),
    **_map_operators(VectorWork("activation", 3), "HardSigmoid"),
    **_map_operators(VectorWork("activation", 4), "HardSwish"),
    **_map_operators(VectorWork("activation", _NONLINEAR), "Sigmoid Tanh Erf Softplus Softsign"),
    **_map_operators(VectorWork("activation", _NONLINEAR + 1), "Swish Elu Celu Selu"),
    **_map_operators(VectorWork("activation", _NONLINEAR + 3), "Gelu"),
    **_map_operators(VectorWork("activation", 2 * _NONLINEAR + 1), "Mish"),
    **_map_operators(VectorWork("activation", _NONLINEAR + 4), "Softmax LogSoftmax"),
    # Windowed pooling performs these operations per window element.
    **_map_operators(VectorWork("pooling", 1), "MaxPool AveragePool"),
    **_map_operators(VectorWork("pooling", 2), "LpPool"),
    **_map_operators(
        VectorWork("pooling", 1, per_input=True),
        "GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd "
        "ReduceLogSum ArgMax ArgMin CumSum Hardmax",
    ),
    **_map_operators(
        VectorWork("pooling", 2, per_input=True), "GlobalLpPool ReduceL1 ReduceL2 ReduceSumSquare"
    ),
    **_map_operators(VectorWork("pooling", _NONLINEAR + 3, per_input=True), "ReduceLogSumExp TopK"),
    **_map_operators(VectorWork("normalisation", 2), "BatchNormalization"),
    **_map_operators(VectorWork("normalisation", 4), "RMSNormalization LpNormalization"),
    **_map_operators(
        VectorWork("normalisation", 7),
        "LayerNormalization GroupNormalization InstanceNormalization MeanVarianceNormalization",
    ),
    **_map_operators(VectorWork("normalisation", _NONLINEAR + 7), "LRN"),
    **_map_operators(
        VectorWork("elementwise", 1),
        "Add Sub Mul Neg Abs Sign Min Max Sum Mean Floor Ceil Round Where Equal Less LessOrEqual "
        "Greater GreaterOrEqual Not And Or Xor IsNaN IsInf Cast CastLike Trilu BitShift "
        "BitwiseAnd BitwiseOr BitwiseXor BitwiseNot",
    ),
    **_map_operators(VectorWork("elementwise", 2), "Div Mod Pow QuantizeLinear DequantizeLinear"),
    **_map_operators(VectorWork("elementwise", 3), "RotaryEmbedding"),
    **_map_operators(
        VectorWork("elementwise", _NONLINEAR),
        "Exp Log Sqrt Reciprocal Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh "
        "DynamicQuantizeLinear Resize Upsample GridSample",
    ),
    **_map_operators(
        VectorWork("movement", 1),
        "Transpose Concat Split Slice Pad Gather GatherElements GatherND ScatterElements "
        "ScatterND Tile Expand DepthToSpace SpaceToDepth ReverseSequence OneHot Range "
        "ConstantOfShape EyeLike",
    ),
}

FILTER_POSITIONS: Final[Mapping[str, int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "Einsum", "Attention"), 1),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "LSTM", "GRU", "RNN"), 1),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), 3),
}
"""The GEMM operators, each with the index of the input that is its filter."""

VIEWS: Final = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"})
"""Operators that change only a tensor's shape or name, and produce no layer."""

CLAMPS: Final = frozenset({"Relu", "Clip"})
"""Activations that take no time when fused, because the accumulator saturates its output anyway."""

OPERATORS: Final = frozenset({*VECTOR_OPERATORS, *FILTER_POSITIONS, *VIEWS})
