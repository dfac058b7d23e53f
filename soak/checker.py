"""Counts what went wrong, from the source and the targets alone. It imports nothing of the product."""

import csv
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

COLUMNS = "day, seq, note"


@dataclass
class Verdict:
    rows: int
    lost: int
    repeated: int
    out_of_order: int
    half_committed: int
    invented: int
    in_doubt: int

    @property
    def is_clean(self):
        return self.rows > 0 and not any(count for name, count in vars(self).items() if name != "rows")


def rows_of(connection, query):
    cursor = connection.cursor()
    cursor.execute(query)
    return [tuple(row) for row in cursor.fetchall()]


def file_rows(folder):
    with (folder / "copy.csv").open(newline="") as file:
        return [(int(row["day"]), int(row["seq"]), row["note"]) for row in csv.DictReader(file)]


def torn(decider, branch, block_rows):
    """While rows flow: by how many rows a branch is ahead of the decider, or more than one block behind it."""
    before, theirs, after = (rows_of(one, "select count(*) from copy")[0][0] for one in (decider, branch, decider))
    return max(0, theirs - after, before - theirs - block_rows)


def check(source, postgres, mariadb, folder, torn_rows):
    """`source` is the committed rows. The targets have no key, so that a repeated row stays."""
    targets = [rows_of(one, f"select {COLUMNS} from copy order by arrival") for one in (postgres, mariadb)]
    targets.append(file_rows(folder))
    wanted, counts = set(source), [Counter(rows) for rows in targets]
    everywhere, anywhere = (join(*map(set, counts)) for join in (set.intersection, set.union))
    doubts = rows_of(postgres, "select gid from pg_prepared_xacts") + rows_of(mariadb, "xa recover")
    return Verdict(
        rows=len(wanted),
        lost=len(wanted - anywhere),
        repeated=sum(count - 1 for one in counts for count in one.values()),
        out_of_order=sum(later[:2] < earlier[:2] for rows in targets for earlier, later in pairwise(rows)),
        half_committed=len(anywhere - everywhere) + torn_rows,
        invented=len(anywhere - wanted),
        in_doubt=len(doubts) + len(list(folder.glob(".ismstream-*"))),
    )
