from duration import seconds

assert seconds("45s") == 45
assert seconds("10h") == 36000
assert seconds("1h1s") == 3601
assert seconds("90m15s") == 5415
