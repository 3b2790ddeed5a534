"""From a command line, and the files that it names, to options."""
