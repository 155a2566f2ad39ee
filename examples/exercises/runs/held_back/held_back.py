from runs import encode

assert encode("") == ""
assert encode("abc") == "abc"
assert encode("aabaa") == "a2ba2"
assert encode("z" * 12) == "z12"
