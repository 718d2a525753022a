"""Which approximation goes where, and the published ones that we compare with."""
