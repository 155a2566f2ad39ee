from unittest import TestCase

from clamp import clamp

assert clamp(-4, -2, 9) == -2
assert clamp(10, -2, 9) == 9
assert clamp(0.5, 0, 1) == 0.5
assert clamp(7, 4, 4) == 4
TestCase().assertRaises(ValueError, clamp, 1, 3, 0)
