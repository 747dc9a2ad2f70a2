"""Process groups, all-reduce, and KV transfer between engines."""
