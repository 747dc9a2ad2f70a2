"""Strict YAML configs and the placement of nodes on ranks."""
