"""Architectures, and the hook that replaces their activations."""
