"""The weight format, loading and publishing."""

from gcu_zoo.zoo.loading import list_pretrained, load_pretrained, read_weights
from gcu_zoo.zoo.publishing import check_destination, publish
from gcu_zoo.zoo.weight_format import Weights

__all__ = ["Weights", "check_destination", "list_pretrained", "load_pretrained", "publish", "read_weights"]
