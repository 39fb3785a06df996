"""The launcher process on one node, which starts, watches and ends that node's workers."""
