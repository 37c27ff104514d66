"""Networks, their weights and their own settings."""
