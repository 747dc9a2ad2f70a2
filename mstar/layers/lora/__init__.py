"""LoRA adapters: their slots on the device, and how a step's tokens reach them."""
