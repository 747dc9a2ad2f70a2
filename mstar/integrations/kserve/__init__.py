"""Requests and replies as named tensors, for Triton and for Dynamo's KServe frontend.

Triton's backend imports this package, so it must run on numpy 1 as well as 2.
"""
