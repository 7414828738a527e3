"""One look-up for each stored form: make its key, find and check an entry, or else compile and store."""
