"""Text that people type: config lines, `--name=value` settings, and quoting it back in messages."""
