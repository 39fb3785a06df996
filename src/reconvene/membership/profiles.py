"""Where a worker spends its time. Workers import this, so it imports nothing."""

# The percent of a window that was spent at each place.
Profile = dict[str, int]

PROFILE_WINDOW = 4.0
IN_A_COLLECTIVE = "a collective"
