"""The folder that crosses from building to serving."""
