"""Plain data that every package shares: what a network takes and gives, and how media becomes that."""
