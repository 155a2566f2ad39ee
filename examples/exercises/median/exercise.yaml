goal: >-
  Fix median(numbers) in stats.py. It is wrong for lists of even length, and it must not change its argument.
writable_files: [stats.py]
read_only_files: [check.py]
checks: [python3 check.py]
held_back_checks: [python3 held_back.py]
