"""The result of mutation testing, as it is stored in a run's records and printed by `--json`."""

from msgspec import Struct

MUTATION_RECORD_PREFIX = "mutants/"


class SurvivingMutant(Struct, frozen=True):
    """A mutant that no check notices. `is_new_behaviour` is false if it only restores deleted code."""

    description: str
    is_new_behaviour: bool = True


class MutationReport(Struct, frozen=True):
    """How the checks respond to mutants of the lines of code that changed between the snapshot and `commit`.

    - `line_count`: the number of those lines. Any that no other field counts has no valid mutant.
    - `noticed_line_count`: the lines for which a check fails on every valid mutant.
    - `unnoticed_lines`: by path, the numbers of the lines with a surviving mutant.
    - `unmeasured_lines`: by path, the numbers of the lines with a mutant that was not run.
    - `mutant_count`, `seconds`: how many mutants were run, and how long that took.
    - `skip_reason`: why no mutant was run, or empty.
    """

    commit: str
    line_count: int
    noticed_line_count: int
    unnoticed_lines: dict[str, list[int]]
    unmeasured_lines: dict[str, list[int]]
    survivors: list[SurvivingMutant]
    mutant_count: int = 0
    seconds: float = 0
    skip_reason: str = ""


class MutationRecord(Struct, frozen=True):
    """A stored `report`. A later commit does not rerun the mutants in `killed_keys` if their files are unchanged."""

    report: MutationReport
    killed_keys: list[str]
