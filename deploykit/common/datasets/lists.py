"""Reads a list in which each input has one class."""

from deploykit.common.datasets.kinds.registry import LABEL_KINDS

read_list = LABEL_KINDS["class"].read_list
