from distance import to_kilometres
from temperature import to_fahrenheit

for number in (0, 10, 100):
    print(f"{number:3} C = {to_fahrenheit(number):5.1f} F    {number:3} mi = {to_kilometres(number):5.1f} km")
