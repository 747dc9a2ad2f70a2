"""What can be said of a LoRA adapter without PyTorch: its config, and the names of its layers."""
