"""`stoker quantize`: calibrates a model a block at a time, and writes it in a narrow format."""
