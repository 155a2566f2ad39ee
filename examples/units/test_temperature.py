import unittest


class Temperature(unittest.TestCase):
    def test_known_points(self):
        from temperature import to_fahrenheit

        for celsius, fahrenheit in ((-40, -40), (0, 32), (37, 98.6), (100, 212)):
            self.assertAlmostEqual(to_fahrenheit(celsius), fahrenheit)
