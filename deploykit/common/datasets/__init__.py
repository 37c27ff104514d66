"""Lists files and their labels. Nothing here decodes a pixel."""
