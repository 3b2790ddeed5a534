"""Now `rewrites`."""
