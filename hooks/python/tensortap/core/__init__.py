"""Saving and comparing values by name, under the names that msprobe's users know."""

from tensortap.core.single_comparator import SingleComparator
from tensortap.core.single_save import SingleSave

__all__ = ["SingleComparator", "SingleSave"]
