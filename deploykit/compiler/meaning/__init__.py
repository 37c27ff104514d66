"""Works out which task a model does, which classes it knows and how its outputs are read."""
