"""The one loop, and the thread or process that hosts it."""
