"""The command line: flags and variables in, one checked configuration out."""
