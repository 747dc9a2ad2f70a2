# One GPU holds the language model and, if the checkpoint has one, the vision encoder.
model: qwen3_5
