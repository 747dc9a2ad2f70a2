"""Networks and serving logic that several families use. Nothing here imports a family."""
