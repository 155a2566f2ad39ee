from stats import median

numbers = [9, 1, 5, 3]
assert median(numbers) == 4
assert numbers == [9, 1, 5, 3]
assert median([7]) == 7
assert median([-1, -2]) == -1.5
