"""`stoker verify`: how far a model's predictions are from a reference's, and where they part."""
