"""Activations as functions and modules, their registry, and GCU's fused kernels."""

from torch import sigmoid, tanh
from torch.nn.functional import gelu, leaky_relu, mish, relu, silu

from gcu_zoo.activations.formulas import ASU, DSU, NCU, SQU, SSU, Cubic, asu, cubic, dsu, ncu, squ, ssu
from gcu_zoo.activations.growing_cosine import GCU, gcu
from gcu_zoo.activations.registry import create_activation, list_activations, register_activation

swish = silu

__all__ = [
    "ASU", "DSU", "GCU", "NCU", "SQU", "SSU", "Cubic",
    "asu", "cubic", "dsu", "gcu", "gelu", "leaky_relu", "mish", "ncu", "relu", "sigmoid", "silu", "squ",
    "ssu", "swish", "tanh",
    "create_activation", "list_activations", "register_activation",
]  # fmt: skip
