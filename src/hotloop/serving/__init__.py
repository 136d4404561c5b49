"""`hotloop serve`: HTTP only."""
