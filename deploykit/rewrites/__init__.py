"""Cheaper forms of a model. Each works on any model that allows it, and knows no architecture by name."""
