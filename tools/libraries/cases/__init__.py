"""One module for each library. A case is a public generator of (name, value) pairs."""
