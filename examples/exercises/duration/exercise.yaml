goal: >-
  Write seconds(text) in duration.py. It turns a duration such as "1h30m5s" into a number of seconds.
  Any of the three parts may be missing.
writable_files: [duration.py]
read_only_files: [check.py]
checks: [python3 check.py]
held_back_checks: [python3 held_back.py]
