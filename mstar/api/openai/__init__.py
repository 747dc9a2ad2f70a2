"""OpenAI's HTTP requests and replies."""
