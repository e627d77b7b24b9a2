"""Sweeps, reports, benchmarks and the paper's figures."""
