"""The `mstar` and `mstar-serve` commands."""
