"""The vision encoder of SmolVLM, BAGEL and pi0.5."""
