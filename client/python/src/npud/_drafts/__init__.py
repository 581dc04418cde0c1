"""Building a resident set, one tensor after another."""
