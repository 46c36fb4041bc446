"""Other programs' label files. Each reader turns a row into a `Ballot`."""
