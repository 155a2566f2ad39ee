goal: >-
  Write clamp(value, low, high) in clamp.py. It returns value limited to the range low..high.
  It raises ValueError if low > high.
writable_files: [clamp.py]
read_only_files: [check.py]
checks: [python3 check.py]
held_back_checks: [python3 held_back.py]
