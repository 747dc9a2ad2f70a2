"""What V-JEPA 2 and V-JEPA 2-AC share."""
