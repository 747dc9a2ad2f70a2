"""The formats of weight matrices. Each is a `LinearMethod`, so that layers know none of them."""
