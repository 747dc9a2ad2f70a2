"""Model families. Each is imported only when a config names it."""
