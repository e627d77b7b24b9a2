"""The weight format, loading and publishing."""
