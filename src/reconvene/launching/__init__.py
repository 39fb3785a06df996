"""Running a function on a group of new processes, from a Python program."""
