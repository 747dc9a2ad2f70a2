"""The standalone FastAPI server."""
