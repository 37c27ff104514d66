"""From a bundle to answers. This half needs no torch."""
