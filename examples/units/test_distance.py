import unittest


class Distance(unittest.TestCase):
    def test_known_lengths(self):
        from distance import to_kilometres

        for miles, kilometres in ((0, 0), (1, 1.609344), (26.2, 42.1648128)):
            self.assertAlmostEqual(to_kilometres(miles), kilometres)
