"""Finding the activations of any `nn.Module`, and replacing them."""

from gcu_zoo.replace.replace import Site, find_sites, replace_activations

__all__ = ["Site", "find_sites", "replace_activations"]
