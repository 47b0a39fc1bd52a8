"""`stoker build`: does a model's start-up work once, and keeps the result as an engine."""
