"""Libraries that a job builds at run time, as data: what is asked for, read and stored."""
