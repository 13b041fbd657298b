"""Replaces equal small constants with one for each device."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from shared_vars._tf.protos import NodeDef
from shared_vars.rewrite import placement, rounding
from shared_vars.rewrite.graph_view import Edit
from shared_vars.rewrite.handle_analysis import Scope
from shared_vars.rewrite.merge_report import Entry
from shared_vars.rewrite.reads import Needs

_LARGEST = 1024  # Bytes of the serialized value.
# Any other attribute ties a constant to a cluster, a device or a gradient.
_PLAIN_ATTRS = frozenset({"dtype", "value", "_output_shapes"})


def share_constants(scope: Scope, edit: Edit, needs: Needs) -> Iterator[Entry]:
    view = scope.view
    awaited = {name for controls in view.controls.values() for name in controls}
    groups = collections.defaultdict(list)
    for name, node in view.nodes.items():
        if (
            node.op == "Const"
            and needs(name)
            and not (node.input or name in awaited or edit.is_named(name))
            and _PLAIN_ATTRS.issuperset(node.attr)
            and node.attr["value"].ByteSize() <= _LARGEST
            and not rounding.constant_may_be_summed(view, node)
        ):
            # The placer puts a constant that has no device with its consumers.
            devices = node.device or frozenset(view.nodes[x].device for x in view.consumers[name])
            groups[devices, node.attr["value"].SerializeToString(deterministic=True)].append(node)

    for equal in groups.values():
        if len(equal) == 1:
            continue
        # It gets a new name. With an old one, feeding that node would feed the others too.
        shared = NodeDef()
        shared.CopyFrom(equal[0])
        shared.name = edit.new_name("shared_constant", (node.name for node in equal))
        edit.put(shared)
        for node in equal:
            edit.supersede(node, "output", view.tensor(shared.name, "output"), shared.name)
        for node in equal[1:]:
            device = placement.device_label(node.device)
            yield Entry("constant", node.name, device, shared=True, fetches=needs(node.name))
