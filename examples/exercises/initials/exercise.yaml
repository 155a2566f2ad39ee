goal: >-
  Write initials(name) in names.py. It returns the first letter of each word, in upper case,
  each followed by a dot, with no spaces.
writable_files: [names.py]
read_only_files: [check.py]
checks: [python3 check.py]
held_back_checks: [python3 held_back.py]
