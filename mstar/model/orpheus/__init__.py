"""Orpheus: a Llama that writes audio codes, streaming into the SNAC decoder."""
