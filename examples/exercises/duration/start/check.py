from duration import seconds

assert seconds("1h30m5s") == 5405
assert seconds("2m") == 120
