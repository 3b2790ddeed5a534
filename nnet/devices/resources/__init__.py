"""What a device keeps between commands: its memory pool, its kernel cache and its lock."""
