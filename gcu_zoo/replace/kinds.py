"""Which activation calls are sites, and of which kind, by where their values come from and go."""

from gcu_zoo.replace.dataflow import ACTIVATION, Event, Node

KINDS = ("conv", "gate", "dense")


def sets_scale(node: Node) -> bool:
    return node.norm is not None or node.is_layer or node.op == ACTIVATION


def is_site(event: Event) -> bool:
    node = event.node
    if not node.parents or (event.behaviour == "periodic" and not _is_a_layers_own_wave(node)):
        return False
    users = list(node.downstream(lambda later: sets_scale(later) or later.is_product or later.is_index))
    if any(map(_has_weights, users)):
        return True
    if any(user.is_attention for user in users):
        return False
    return event.behaviour == "activation" or _is_mixed_with_its_like(node)


def kind_of(event: Event) -> str:
    if event.spatial:
        return "conv"
    node = event.node
    # A detector's boxes go on to pick parts of maps, which is not gating them.
    later = node.downstream(lambda after: node.per_region and (after.is_index or after.pools_regions))
    gates = any(after.joins_map and not (node.per_region and after.pools_regions) for after in later)
    return "gate" if gates else "dense"


def _has_weights(node: Node) -> bool:
    return (node.is_layer and not node.is_product) or node.norm is not None


def _is_a_layers_own_wave(node: Node) -> bool:
    """Whether a sine is all that becomes of a learnt layer's output, as in a SIREN.

    A positional encoding has fixed frequencies, or a cosine beside the sine. A formula such as x + sin²x
    brings the layer's output back in.
    """
    layers = [before for before in node.upstream(sets_scale) if before.is_learnt and _has_weights(before)]
    beside = {after for layer in layers for after in layer.downstream(sets_scale)}
    return (
        bool(layers)
        and not any(other.label == {"sin": "cos", "cos": "sin"}.get(node.label) for other in beside)
        and beside.isdisjoint(node.downstream(sets_scale))
    )


def _is_mixed_with_its_like(node: Node) -> bool:
    """Whether a tanh or sine is multiplied only by its like on its way to a layer, as in the "modified MLP".

    There is then no other value that it could be the gate of, as there is in an LSTM.
    """
    users = list(node.downstream(lambda later: sets_scale(later) or later.is_index))
    factors = {
        before
        for product in users
        if product.is_product
        for before in product.upstream(sets_scale)
        if sets_scale(before) or not before.parents
    }
    return (
        node.label in ("tanh", "sin", "cos")
        and any(map(_has_weights, users))
        and all(factor.label == node.label for factor in factors)
    )
