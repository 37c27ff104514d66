"""The public functions. The command line calls them, or the steps that they call."""
