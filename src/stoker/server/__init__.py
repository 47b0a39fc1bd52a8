"""Network front ends."""
