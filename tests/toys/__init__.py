"""Small models that between them use the whole author's API. Each takes a Llama checkpoint."""
