from names import initials

assert initials("red green") == "R.G."
