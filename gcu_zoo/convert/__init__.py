"""Fitting a replacement to a trained network."""
