"""Reading sound, and finding recordings."""
