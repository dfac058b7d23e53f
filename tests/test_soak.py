import subprocess
import sys

import pytest

from soak.bank import bank
from soak.feed import feed
from soak.project.run import soak_project
from soak.run import soak
from soak.transfers import transfers


def test_a_short_storm_costs_no_row():
    assert soak(12, seed=2, day_seconds=8).is_clean


def test_pgbench_is_mirrored_in_whole_transactions_while_every_role_and_server_is_killed():
    assert bank(9, seed=1, accounts=10_000) == []


def test_a_short_feed_of_files():
    assert feed(12, seed=1, pause=0.2) == {}


def test_transfers_with_cascades_keep_their_total_through_kills_and_a_promotion():
    assert transfers("mariadb", 8, seed=1, customers=1000) == []


def test_damaged_bytes_end_in_an_error_with_a_cause():
    done = subprocess.run([sys.executable, "-m", "soak", "--fuzz", "300"], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and done.stdout.count("300 inputs, 0 failed") == 5, done.stdout + done.stderr


@pytest.mark.timeout(900)
def test_every_source_through_an_upgrade_edits_a_restore_and_faults():
    edits = [("add_a_sink", "wal"), ("rename_a_sink", "serial"), ("delete_a_topic", "topic"), ("pause", "files")]
    edits += [("add_a_column", "timestamp"), ("damage_and_repair", "binlog")]
    assert soak_project(20, seed=1, rounds=[edits, [("restore_a_target",)]], most=4) is None
