from runs import encode

assert encode("aaabcc") == "a3bc2"
