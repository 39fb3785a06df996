"""Starting a job on other hosts: one conductor on this machine, and over ssh an outpost on each."""
