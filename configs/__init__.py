"""The shipped configs, installed as `gcu_zoo.configs`."""
