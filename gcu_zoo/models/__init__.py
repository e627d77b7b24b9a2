"""The architectures, and their registry."""

from gcu_zoo.models.registry import build_network, list_models, register_model

__all__ = ["build_network", "list_models", "register_model"]
