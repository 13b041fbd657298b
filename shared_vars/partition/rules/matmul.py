"""Products of matrices, and their diagonals."""

from __future__ import annotations

from shared_vars.partition.programs.nodes import Node
from shared_vars.partition.rules import equations
from shared_vars.partition.rules.signatures import Signature, letters, rule

_EACH = [(0,), (1,)]


@rule("MatMul")
def _matmul(node: Node) -> Signature:
    left = "ba" if node.attr("transpose_a") else "ab"
    right = "cb" if node.attr("transpose_b") else "bc"
    return Signature([left, right], ["ac"], "b", _EACH)


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _batch_matmul(node: Node) -> Signature:
    batch = letters(max(node.rank(0), node.rank(1)) - 2, 3)
    left, right = (batch[len(batch) + 2 - node.rank(at) :] for at in (0, 1))
    left += "ba" if node.attr("adj_x") else "ab"
    right += "cb" if node.attr("adj_y") else "bc"
    return Signature([left, right], [batch + "ac"], "b", _EACH, broadcasts=True)


@rule("Einsum")
def _einsum(node: Node) -> Signature:
    sides, output = node.attr("equation").decode().split("->")
    terms = sides.split(",")
    names = sorted(set(sides) - set(",."))
    renamed = str.maketrans("".join(names), letters(len(names)))
    spans = [node.rank(at) - len(x) + 3 if "..." in x else 0 for at, x in enumerate(terms)]
    rest = letters(max(spans), len(names))
    inputs = [
        x.translate(renamed).replace("...", rest[len(rest) - span :])
        for x, span in zip(terms, spans)
    ]
    output = output.translate(renamed).replace("...", rest)
    summed = "".join(x for x in letters(len(names)) if x not in output)
    return Signature(inputs, [output], summed, _EACH[: len(terms)], broadcasts=True)


@rule("""
    MatrixDiag MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3
    MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3
""")
def _diagonal(node: Node) -> Signature | None:
    """A band of diagonals runs whole: TensorFlow infers wrong shapes for it if rows are open."""
    kind = node.op.type
    if kind[-2] == "V" and len(set(node.ints(1 + ("Set" in kind)))) > 1:
        return None
    equation = "*YZ *. -> *YZ" if "Set" in kind else "*.. -> *." if "Part" in kind else "*. -> *.."
    return equations.read(equation, node)
