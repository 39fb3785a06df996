"""Who is in the job. Pure: events and the time go in, effects come out."""
