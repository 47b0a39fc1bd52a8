"""Plain data and errors that every other layer shares."""
