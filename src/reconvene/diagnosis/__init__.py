"""What happened to a job, in words, as a log and as a page."""
