"""The CPU back end: the reference, with fast paths where they pay."""
