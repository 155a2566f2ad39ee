goal: >-
  Write encode(text) in runs.py. It replaces each run of one character by the character and its count.
  A count of 1 is left out.
writable_files: [runs.py]
read_only_files: [check.py]
checks: [python3 check.py]
held_back_checks: [python3 held_back.py]
