"""Leader election and the login limit, with wall clocks that step or differ."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import select, update

from plugin.auth import passwords
from plugin.database.tables import Heartbeat, LoginAttempt, get_utc_now
from plugin.runtime import leader_election
from testkit.harness import PASSWORD, ServiceHarness

HOUR_SECONDS = 3600


class SimulatedCluster:
    """Two services on one database, with simulated clocks. Service 0 has election priority."""

    def __init__(self, directory, monkeypatch, database_settings):
        self.elapsed_seconds, self.clock_offsets, self._index = 0, [0, 0], 0
        self._start_time = get_utc_now()
        monkeypatch.setattr(leader_election, "get_utc_now", self._read_wall_clock)
        monotonic_clock = SimpleNamespace(monotonic=lambda: self.elapsed_seconds)
        monkeypatch.setattr(leader_election, "time", monotonic_clock, raising=False)
        self.harnesses = [
            ServiceHarness(directory, None, listener={"port": port}, **database_settings)
            for port in (1, 2)
        ]
        self.elections = [
            leader_election.LeaderElection(harness.installation) for harness in self.harnesses
        ]
        self.names = [election.name for election in self.elections]

    def _read_wall_clock(self):
        seconds = self.elapsed_seconds + self.clock_offsets[self._index]
        return self._start_time + timedelta(seconds=seconds)

    def advance_time(self, seconds, running_indices=(0, 1)):
        for _ in range(seconds):
            self.elapsed_seconds += 1
            for self._index in running_indices:
                self.elections[self._index].send_heartbeat()

    def list_live_services(self, index):
        self._index = index
        with self.harnesses[index].database.begin_read() as session:
            return leader_election.list_live_services(session)

    def list_leaders(self):
        return [index for index, election in enumerate(self.elections) if election.is_leader]


@pytest.fixture
def cluster(tmp_path, monkeypatch, database_settings):
    return SimulatedCluster(tmp_path, monkeypatch, database_settings)


@pytest.mark.parametrize(
    "offsets",
    [
        (-HOUR_SECONDS, -HOUR_SECONDS),
        (HOUR_SECONDS, HOUR_SECONDS),
        (-HOUR_SECONDS, 0),
        (0, HOUR_SECONDS),
    ],
)
def test_clock_step_keeps_one_leader(cluster, offsets):
    cluster.advance_time(7)
    cluster.clock_offsets = offsets
    for _ in range(30):
        cluster.advance_time(1)
        assert cluster.list_leaders() == [0]
        assert cluster.list_live_services(0) == cluster.list_live_services(1) == cluster.names


@pytest.mark.parametrize("offset", [-HOUR_SECONDS, 0, HOUR_SECONDS])
def test_follower_takes_over_after_clock_step(cluster, offset):
    cluster.advance_time(7)
    cluster.clock_offsets = offset, offset
    cluster.advance_time(15, running_indices=[1])
    assert cluster.elections[1].is_leader
    with cluster.harnesses[1].database.begin_read() as session:
        assert session.scalars(select(Heartbeat.service)).all() == [cluster.names[1]]


@pytest.mark.parametrize("offset", [-HOUR_SECONDS, HOUR_SECONDS])
def test_services_started_with_different_clocks_elect_one_leader(cluster, offset):
    cluster.clock_offsets = offset, 0
    cluster.advance_time(7)
    assert cluster.list_leaders() == [0]
    assert cluster.list_live_services(0) == cluster.list_live_services(1) == cluster.names


def test_dead_service_with_future_heartbeat_is_never_alive(cluster):
    cluster.clock_offsets = 30, 0
    cluster.advance_time(1, running_indices=[0])
    for _ in range(45):
        cluster.advance_time(1, running_indices=[1])
        assert cluster.elections[1].is_leader
        assert cluster.list_live_services(1) == [cluster.names[1]]


@pytest.fixture
def rate_limited_harness(tmp_path, database_settings):
    harness = ServiceHarness(tmp_path, None, **database_settings)
    harness.add_user()
    for _ in range(passwords.MAX_ATTEMPTS_PER_NAME):
        with pytest.raises(passwords.LoginError):
            passwords.log_in(harness.database, "reviewer", "wrong", "127.0.0.1")
    return harness


def log_in_with_attempts_ahead(harness, seconds):
    with harness.database.begin_write() as session:
        session.execute(
            update(LoginAttempt).values(created_at=get_utc_now() + timedelta(seconds=seconds))
        )
    return passwords.log_in(harness.database, "reviewer", PASSWORD, "127.0.0.1")


def test_log_in_ignores_attempts_an_hour_in_the_future(rate_limited_harness):
    assert log_in_with_attempts_ahead(rate_limited_harness, HOUR_SECONDS)


def test_log_in_counts_attempts_from_a_clock_slightly_ahead(rate_limited_harness):
    with pytest.raises(passwords.TooManyAttemptsError):
        log_in_with_attempts_ahead(rate_limited_harness, 30)
