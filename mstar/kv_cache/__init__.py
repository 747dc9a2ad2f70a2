"""Bookkeeping for paged state. Holds no tensors."""
