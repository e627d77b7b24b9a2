"""Image sources, decoding and batched augmentation."""

IGNORED_LABEL = -100
"""The label of filler rows, which no metric may count. It is cross-entropy's default `ignore_index`."""
