"""The rules of ops whose axes relate in a fixed way, each as an equation of labels.

`signatures` explains the labels. A small letter that an output lacks is summed over. Besides:

- `*` is any number of axes with small letters, and `~` any number with dots.
- `_` is an input that is needed whole, or an output with no axes.
- `#` begins an input that is the first output's shape.
"""

from __future__ import annotations

import functools

from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.rules.signatures import RESERVED, RULES, Signature, letters

_EQUATIONS = {
    # Convolutions, pooling and images.
    "a~ -> a~": """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D
        ExtractImagePatches ExtractVolumePatches LRN MaxPool MaxPool3D MaxPoolV2 Mfcc ResizeArea
        ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
        ScaleAndTranslate SpaceToDepth""",
    "a~ a~ -> a~": "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad",
    "a~ a~ a~ -> a~": """LRNGrad MaxPool3DGrad MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad
        MaxPoolGradGradV2 MaxPoolGradV2""",
    "#a~ a~ -> a~": "AvgPool3DGrad AvgPoolGrad",
    "#a~ _ a~ -> a~": """Conv2DBackpropInput Conv3DBackpropInputV2
        DepthwiseConv2dNativeBackpropInput""",
    "a~ #.~ a~ -> .~": """Conv2DBackpropFilter Conv3DBackpropFilterV2
        DepthwiseConv2dNativeBackpropFilter""",
    "aXYZ _ a... -> aXYZ": "Dilation2DBackpropInput",
    "a... XYZ a... -> XYZ": "Dilation2DBackpropFilter",
    "*XYZ -> *XYZ": "AdjustContrastv2 AdjustHue AdjustSaturation FFT3D IFFT3D",
    "aXYZ a.. -> aXYZ": "DrawBoundingBoxes DrawBoundingBoxesV2",
    "a..Z _ a. -> a..Z": "ExtractGlimpse ExtractGlimpseV2",
    "a... a.. -> a.. a. a. a": "CombinedNonMaxSuppression",
    # Along the last axes.
    "*Z -> *Z": "FFT HSVToRGB IFFT LogSoftmax RGBToHSV Softmax",
    "*Z *Z -> *Z": "Cross",
    "*Z -> *Z *Z": "IsotonicRegression",
    "*. -> *": "NthElement",
    "*. -> *.": "IRFFT RFFT",
    "*. -> *. *.": "TopKV2",
    "*.. -> *..": "IRFFT2D RFFT2D",
    "*... -> *...": "IRFFT3D RFFT3D",
    "a. a -> a": "InTopK InTopKV2",
    "a. ab -> ab": "LowerBound UpperBound",
    "aZ a -> a aZ": "SparseSoftmaxCrossEntropyWithLogits",
    "a -> .a": "UnravelIndex",
    # Matrices.
    "*YZ -> *YZ": """Cholesky FFT2D IFFT2D MatrixBandPart MatrixInverse MatrixLogarithm
        MatrixSquareRoot""",
    "*.. -> *": "MatrixDeterminant",
    "*.. -> * *": "LogMatrixDeterminant",
    "*YZ -> *YZ *Z": "Lu",
    "*YZ -> *Z *YZ": "Eig SelfAdjointEigV2",
    "*Y. -> *Y. *..": "Qr",
    "*YZ -> *. *Y. *Z.": "Svd",
    "*.Y *.Z -> *YZ": "MatrixSolveLs",
    "*.. *YZ -> *YZ": "TridiagonalSolve",
    "*.. *.. *.. *YZ -> *YZ": "TridiagonalMatMul",
    # Sums.
    "* -> _": "L2Loss",
    "* -> .": "HistogramFixedWidth",
    "* * -> * _ _": "FakeQuantWithMinMaxVarsGradient",
    "*Z *Z -> *Z Z Z": "FakeQuantWithMinMaxVarsPerChannelGradient",
}
# In these, an input's axis may have length 1 instead.
_BROADCASTING = {
    "*.. *Za -> *Za": "BandedTriangularSolve MatrixSolve MatrixTriangularSolve",
    "a..Z a. -> a..Z": "ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    "aZ aZ -> a aZ": "SoftmaxCrossEntropyWithLogits",
}


def read(equation: str, node: Node, broadcasts: bool = False) -> Signature | None:
    """The signature of `node`, if its ranks fit the equation."""
    inputs, outputs = (side.split() for side in equation.split("->"))
    ranks = {
        at: len(node.entries(at)) if term[0] == "#" else node.rank(at)
        for at, term in enumerate(inputs)
        if term != "_"
    }
    span = max(rank - len(inputs[at].lstrip("#")) + 1 for at, rank in ranks.items())
    spelt = str.maketrans({"*": letters(span, 2), "~": "." * span, "_": "", "#": ""})
    given, made = ([term.translate(spelt) for term in side] for side in (inputs, outputs))
    for at in (at for at in ranks if broadcasts and inputs[at][0] == "*"):
        given[at] = given[at][-ranks[at] :]
    if any(len(given[at]) != rank for at, rank in ranks.items()):
        return None
    for at, output in enumerate(node.op.outputs):
        if output.shape.rank not in (None, len(made[at])):
            if at in node.wanted:
                return None
            made[at] = RESERVED  # A stand-in, as for singular vectors that were not asked for.
    summed = "".join(filter(str.islower, given[min(ranks)]))
    summed = "".join(x for x in summed if any(x not in y and y != RESERVED for y in made))
    signature = Signature(given, made, summed, broadcasts=broadcasts)
    for at in (at for at, term in enumerate(inputs) if term[0] == "#"):
        signature.shapes, signature.dims, given[at] = {at: given[at]}, node.entries(at), ""
    return signature


for _table in (_EQUATIONS, _BROADCASTING):
    for _equation, _kinds in _table.items():
        _rule = functools.partial(read, _equation, broadcasts=_table is _BROADCASTING)
        RULES.update(dict.fromkeys(_kinds.split(), _rule))
