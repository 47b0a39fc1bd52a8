"""The processes of a model with several ranks.

The leader runs the one loop, and sends each plan to the followers, which run it on their own
shares. `crew` starts and watches them, and `launchers` joins those that other hosts start.
"""
