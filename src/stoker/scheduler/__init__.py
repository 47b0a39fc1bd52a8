"""Decides what each step computes, from counts and page numbers alone."""
