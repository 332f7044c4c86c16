"""`fusee dump`: a compilation written out for people to read. Equal jobs give equal files."""
