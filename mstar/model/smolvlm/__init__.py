"""SmolVLM: a SigLIP encoder whose tiles are spliced into a Llama prompt."""
