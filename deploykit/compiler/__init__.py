"""From a model to a bundle. This half needs torch."""
