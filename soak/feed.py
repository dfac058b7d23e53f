"""Partners' files arrive over SFTP, some damaged, slow or twice, while two hosts are killed at random."""

import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from ismstream.config.stores import StoreSystem
from ismstream.files.connection import StoreConnection
from ismstream.files.names import locate
from ismstream.state.store import State
from tests.file_servers import OpenSsh
from tests.rig import Rig, write_yaml
from tests.scratch import Scratch
from tests.servers import Kafka, Postgres, until

DAMAGES = {
    "a value of the wrong type": lambda text: text.replace("\nT,", "x\nT,"),
    "a missing trailer": lambda text: text[: text.rindex("T,")],
    "a lost record": lambda text: text.replace(text.splitlines(keepends=True)[-2], ""),
    "a broken record": lambda text: text.replace("\nT,", ",,\nT,"),
}


def _text(number, rows):
    return "file,n\n" + "".join(f"{number},{row}\n" for row in range(rows)) + f"T,{rows}\n"


class Partner(threading.Thread):
    def __init__(self, place, count, chance, pause):
        super().__init__()
        self.connection = StoreConnection("partner", StoreSystem.model_validate(place.system), Path())
        self.place, self.chance, self.pause = place, chance, pause
        self.rows = {number: chance.randint(1, 400) for number in range(count)}
        order = chance.sample(range(count), count)
        self.damaged, self.slow, self.twice = set(order[::7]), set(order[::5]), set(order[1::6])
        self.texts = {number: _text(number, rows) for number, rows in self.rows.items()}
        for number in self.damaged:
            self.texts[number] = chance.choice(list(DAMAGES.values()))(self.texts[number])

    def _pieces(self, number):
        data = self.texts[number].encode()
        yield data[: len(data) // 2]
        time.sleep(1.5 * (number in self.slow))
        yield data[len(data) // 2 :]

    def run(self):
        # A repeat comes at any later moment: before, while or after the first copy is loaded.
        repeats = [(number + self.chance.uniform(0, 6), number) for number in self.twice]
        with closing(self.connection), self.connection.use() as store:
            for _, number in sorted([(number, number) for number in self.rows] + repeats):
                store.write(path := locate(store, f"in_{number}.csv"), self._pieces(number))
                store.write(f"{path}.done", [])
                time.sleep(self.chance.uniform(0, 2 * self.pause))


def _faults(partner, target):
    found, names = Counter(target.run("select file, n from copy")), partner.place.files()
    expected = Counter(
        (number, row) for number, rows in partner.rows.items() if number not in partner.damaged for row in range(rows)
    )
    faults = {"rows lost": (expected - found).total(), "rows too many": (found - expected).total()}
    wanted = {
        f"{'failed' if number in partner.damaged else 'done'}/in_{number}.csv": text.encode()
        for number, text in partner.texts.items()
    }
    faults["files not where they belong"] = sum(names.get(name) != data for name, data in wanted.items())
    faults["reasons missing"] = sum(f"failed/in_{number}.csv.reason" not in names for number in partner.damaged)
    faults["stray files"] = sum(
        not name.endswith(".reason") and wanted.get(name[: name.index(".csv") + 4]) != data
        for name, data in names.items()
    )
    return {name: count for name, count in faults.items() if count}


def feed(files, seed, pause=1.0, say=print):
    """Returns what is wrong at the end."""
    chance = random.Random(seed)
    with ExitStack() as stack:
        postgres, kafka, server = (stack.enter_context(one) for one in (Postgres(fsync="off"), Kafka(), OpenSsh()))
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ismstream-soak-"))), kafka)
        stack.callback(lambda: [run.kill() for run in rig.runs])
        place, target = server.place(), Scratch(postgres).make_copy(columns="file int, n int")
        rig.configure(state=Scratch(postgres).url)
        rig.systems(partner=place, target=target)
        source = {
            "system": "partner",
            "file": "in_*.csv",
            "watch": "300ms",
            "settle": "1s",
            "marker": ".done",
            "fetch_count": 100,
        }
        source |= {
            "archive": "done",
            "reject": "failed",
            "format": {"type": "csv", "trailer": [{"value": "T"}, {"value": "#DATA_COUNT#"}]},
        }
        sinks = {"copy": {"system": "target", "table": "copy"}}
        write_yaml(rig.folder / "topics" / "feed.yaml", {"kind": "batch", "source": source, "sinks": sinks})
        hosts, partner, kills = [rig.start(), rig.start()], Partner(place, files, random.Random(seed), pause), 0
        rig.reaches("running", "feed")
        partner.start()

        def is_busy():
            return partner.is_alive() or any(place.folder.glob("in_*"))

        def put_away():
            return len([*place.folder.glob("*/in_*")])

        while is_busy():
            # Else the kills could come faster than a lease runs out.
            goal = put_away() + chance.randint(1, 10)
            until(lambda goal=goal: put_away() >= goal or not is_busy(), 180, "the feed to go on")
            time.sleep(chance.uniform(0, 1))
            if (role := chance.choice([None, None, "producer", "processor", "sink"])) is None:
                hosts[at := chance.randrange(2)].kill()
                hosts[at] = rig.start()
            for host in hosts if role else ():
                host.child(role).kill()
            kills += 1
        with State(rig.project.settings) as state:
            until(lambda: not state.tasks.get("feed").due.jobs, 120, "the last job to end")
            states = Counter(job.state for job in state.jobs.newest(["feed"], 10 * files))
        faults = _faults(partner, target)
        if any("Traceback" in run.log for run in rig.runs):
            faults["tracebacks"] = [run.log for run in rig.runs if "Traceback" in run.log]
        sent = f"{len(partner.damaged)} damaged, {len(partner.slow)} slow and {len(partner.twice)} sent twice"
        say(f"{files} files, {sent}; {kills} kills; jobs: {dict(states)}")
        say(f"{target.count('copy'):,} rows; {faults or 'no fault'}")
        return faults
