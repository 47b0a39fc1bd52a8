"""The Python interface, and the asynchronous client that servers use."""
