"""Switches: read a flag, set its split, and turn it off or on, in each kind of flag service."""
