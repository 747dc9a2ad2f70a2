"""The parts of streaming codec decoders."""
