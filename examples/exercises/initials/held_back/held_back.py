from names import initials

assert initials("one Two three") == "O.T.T."
assert initials("  far   apart ") == "F.A."
assert initials("solo") == "S."
assert initials("") == ""
