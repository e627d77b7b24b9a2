"""The tasks. Each file stands alone, so that it can be copied, edited and given to `--tasks`."""
