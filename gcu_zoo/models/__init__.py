"""Architectures, and the hook that replaces their activations."""

from gcu_zoo.models.registry import create_model, list_models, register_model
from gcu_zoo.models.replace import Site, replace_activations

__all__ = ["Site", "create_model", "list_models", "register_model", "replace_activations"]
