"""Drafters: each guesses what follows a sequence, for the one verifier to check."""
