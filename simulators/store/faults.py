"""The faults of a simulated cluster, and what its operator does to it."""

from collections.abc import Callable, Iterable
from typing import Literal

from sheepgroup.group.health import Facts, Health, assess, is_drained, loss_without
from sheepgroup.store_protocol import shard_of
from simulators.store.checks import Losses, LossKind, placement_error, without_bytes
from simulators.store.cluster import Cluster
from simulators.store.host import Backup, Host
from simulators.world import Violation

WATCHED_KEY = "a"
ZONES = ("", "", "east", "west")
Harm = Literal["none", "damage", "survivable", "fatal"]
"""What disks may suffer in one schedule: bad bytes on one, losses that leave each set a copy, or any."""


def _is_drained(facts: Facts, host: Host) -> bool:
    assert facts.record
    return is_drained(facts.record, facts.reports, host.id)


class Faults:
    def __init__(self, cluster: Cluster, harm: Harm) -> None:
        self.losses = Losses(cluster.env, cluster.copies)
        self._cluster, self._env, self._world = cluster, cluster.env, cluster.world
        self._random, self._harm = cluster.world.random, harm
        self._backups: dict[Host, Backup] = {}
        self._bytes_lost: set[str] = set()
        """Keys whose bytes were lost with a disk while another node, being full, had only the row."""
        self._restored = self.damaged = False

    def inject(self) -> None:
        cluster, host = self._cluster, self._random.choice(self._cluster.hosts)
        faults: dict[Callable[[Host], None], int] = {self.crash: 12, self.pause: 10, self.cut: 10}
        faults |= {self.stop: 6, self.cut_power: 5, self.fail_sync: 6}
        if self._env.last_to_save in cluster.hosts and self._random.random() < 0.5:
            assert self._env.last_to_save
            host = self._env.last_to_save
        else:
            faults |= {self.place: 10, self.fill: 7, self.regroup: 38, self.drain: 2, self.move: 3}
            faults[self.force_start] = 4
        if self._harm == "damage":
            faults[self.damage] = 8
        elif self._harm != "none":
            faults |= {
                self.empty: 3,
                self.start_without_store: 3,
                self.destroy: 2,
                self.give_up: 6,
                self.restore: 8,
                self.roll_back: 12,
            }
            # Restore more often in the first terms, when more replica sets can lose a disk without losing
            # data.
            if len(self._env.log) < 3:
                faults |= {self.restore: 40, self.roll_back: 60}
        (fault,) = self._random.choices(list(faults), list(faults.values()))
        self._world.note("fault: %s %s", fault.__name__, host.id)
        fault(host)

    # Processes and the network.

    def crash(self, host: Host) -> None:
        host.crash()
        self._cluster.new_term(self._cluster.without(host))

    def stop(self, host: Host) -> None:
        host.stop()
        self.back_up(host)
        self._cluster.new_term(self._cluster.without(host))

    def pause(self, host: Host) -> None:
        host.paused_until = self._world.now + self._random.random()
        self._cluster.new_term(self._cluster.without(host))

    def cut(self, host: Host) -> None:
        cluster = self._cluster
        cut_off = self._env.cut_off = {each.id for each in self._some(0.2, host)} | {host.id}
        cluster.new_term([each for each in cluster.members if each.id not in cut_off] or cluster.members)

    def block_storage_port(self, host: Host) -> None:
        """Its daemon still reaches the others, so no new term begins."""
        self._world.note("fault: block_storage_port %s", host.id)
        self._env.cut_off = {host.id}

    def cut_power(self, _: Host) -> None:
        for host in self._cluster.hosts:
            host.crash()
            host.disk.lose_cache()
        self._cluster.new_term(self._cluster.members)

    def regroup(self, host: Host) -> None:
        self._env.cut_off = set()
        self._cluster.new_term(self._some(self._random.choice((0.5, 0.8, 1)), host))

    def _some(self, share: float, or_else: Host) -> list[Host]:
        return [host for host in self._cluster.hosts if self._random.random() < share] or [or_else]

    # Disks.

    def fill(self, host: Host) -> None:
        host.disk.space.full = not host.disk.space.full

    def fail_sync(self, host: Host) -> None:
        """The node comes back with a cache that the disk does not match, and may lose that cache later.

        This must lose nothing that was acknowledged. If no commit comes now, the next one fails.
        """
        cluster = self._cluster
        host.disk.fails_next_sync = True
        if self._random.random() < 0.3:
            cluster.new_term(cluster.members)
        cluster.clients.write(WATCHED_KEY)
        self._world.run(0.05, lambda: not host.up)
        if host.up:
            return
        if self._random.random() < 0.7:
            cluster.new_term([host, *cluster.members])
            self._world.run(0.03)
            self._write_watched_key()
        if self._random.random() < 0.7:
            host.crash()
            host.disk.lose_cache()
        self._go_on(host)

    def damage(self, host: Host) -> None:
        self._harm, self.damaged = "none", True
        host.disk.database.execute("UPDATE bodies SET data = CAST('999' || data AS BLOB)")
        host.disk.database.commit()

    def empty(self, host: Host) -> None:
        if self._lose([host]):
            host.crash()
            host.disk.load()
            self._go_on(host)

    def start_without_store(self, host: Host) -> None:
        """Starts with an empty store, as when a mount comes late. What that store is given is lost."""
        if self._lose([host]):
            self._end(host)
            store = host.back_up()
            host.disk.load()
            self._go_on(host)
            self._world.run(0.03)
            self._write_watched_key()
            if self._lose([host]):
                self._end(host)
                host.restore(store, store_only=True)
                self._restored = True
                self._go_on(host)

    def destroy(self, host: Host) -> None:
        if self._lose([host]):
            self._replace(host)
            self._cluster.new_term(self._cluster.without(host))

    def back_up(self, host: Host) -> None:
        if self._harm in ("survivable", "fatal") and host in self._cluster.hosts:
            self._world.note("%s is backed up", host.id)
            self._backups[host] = host.back_up(snapshot=self._random.random() < 0.5)

    def move(self, host: Host) -> None:
        """Its files are copied to a new disk, which loses nothing."""
        self._end(host)
        host.disk.copied = True
        self._go_on(host)

    def restore(self, host: Host) -> None:
        host, backup = self._old_state(host)
        if self._lose([host]):
            host.crash()
            host.restore(backup, store_only=self._random.random() < 0.3)
            host.disk.copied = self._restored = True
            self._go_on(host)

    def roll_back(self, host: Host) -> None:
        """Goes back to a snapshot, which keeps inodes and ctimes, so that nothing shows it."""
        host, backup = self._old_state(host)
        if self._lose([host], "rolled back"):
            self._end(host)
            host.restore(backup)
            if backup.memory and self._random.random() < 0.4:
                self._world.note("%s resumes with its memory", host.id)
                host.resume(backup.memory)
                if self._random.random() < 0.3:
                    host.stop()
            self._restored = True
            self._go_on(host)

    def _end(self, host: Host) -> None:
        self._random.choice((host.stop, host.crash))()

    def _old_state(self, host: Host) -> tuple[Host, Backup]:
        """An earlier backup, or else one of a replica that is about to take a write."""
        if self._backups and self._random.random() < 0.4:
            return self._random.choice(list(self._backups.items()))
        cluster = self._cluster
        host = self._random.choice([each for each in cluster.hosts if each.id in self._replicas()] or [host])
        moment = self._random.choice(("in a term", "before a term", "record not yet served", "stopped"))
        if moment == "stopped":
            host.stop()
        elif moment == "record not yet served":
            cluster.new_term(cluster.members)
        backup = host.back_up(snapshot=True)
        self._world.note("%s is backed up: %s", host.id, moment)
        if moment in ("before a term", "stopped"):
            cluster.new_term(cluster.members)
        self._world.run(0.03)
        self._write_watched_key()
        return host, backup

    def _write_watched_key(self) -> None:
        self._cluster.clients.write(WATCHED_KEY, delete=self._random.random() < 0.2)
        self._cluster.finish_operations()

    def _replicas(self) -> tuple[str, ...]:
        return self._env.log[-1].layout.replicas(shard_of(WATCHED_KEY, self._env.shards))

    def _go_on(self, host: Host) -> None:
        """Starts a term, often the worst one: the node is back at once, and the other replicas are gone."""
        cluster, chance = self._cluster, self._random.random()
        if chance < 0.6:
            cluster.new_term([host, *(each for each in cluster.hosts if each.id not in self._replicas())])
            self._world.after(0.03, cluster.clients.get, WATCHED_KEY)
        else:
            cluster.new_term(cluster.without(host) if chance < 0.9 else cluster.members)

    def _lose(self, hosts: list[Host], kind: LossKind = "lost") -> bool:
        """Accounts for the loss of their disks, if this schedule allows it."""
        nodes = [host.id for host in hosts]
        if fatal := self.losses.fatal(nodes, kind):
            if self._harm != "fatal":
                return False
            self._cluster.finish_operations()
            self._excuse(fatal)
        self.losses.lose(nodes, kind)
        if kind != "left out":
            self._note_lost_bytes(hosts)
        return True

    def _note_lost_bytes(self, lost: list[Host]) -> None:
        def keys(hosts: list[Host], condition: str) -> set[str]:
            query = f"SELECT key FROM objects WHERE {condition}"
            return {key for host in hosts for (key,) in host.disk.database.execute(query)}

        self._bytes_lost |= keys(self._cluster.hosts, "body < 0") & keys(lost, "body >= 0")

    def _excuse(self, shards: Iterable[int]) -> None:
        self.losses.excuse(shards)
        self._cluster.clients.allow_for_loss(self.losses.excused)

    def _replace(self, host: Host) -> None:
        self._world.note("%s is gone for good", host.id)
        host.crash()
        self._backups.pop(host, None)
        self._cluster.hosts.remove(host)
        self._cluster.add_host()

    # The operator.

    def place(self, host: Host) -> None:
        if self._random.random() < 0.6:
            host.weight = self._random.choice((0, 0.2, 1, 5))
        else:
            host.zone = self._random.choice(ZONES)
        self._cluster.new_term(self._cluster.members)

    def drain(self, host: Host) -> None:
        """`node remove` on a member, which must lose nothing."""
        cluster = self._cluster
        if host not in cluster.members or len(cluster.members) == 1:
            return
        host.weight = 0
        cluster.new_term(cluster.members)
        if self._env.monitor.wait(1.5, lambda facts: _is_drained(facts, host)):
            host.crash()
            # Otherwise it comes back with its old data, and must give that up by itself.
            if self._random.random() < 0.5:
                host.disk.load()
            host.weight = 1
            cluster.new_term(cluster.without(host), (host.id,))

    def give_up(self, host: Host) -> None:
        """`node remove --force`, which must lose nothing if it has said so."""
        cluster = self._cluster
        if fatal := self.losses.fatal([host.id]):
            if self._harm != "fatal":
                return
            self.crash(host)
            cluster.finish_operations()
            self._env.monitor.wait(1.5, lambda facts: loss_without(facts, host.id))
            shown = loss_without(self._env.monitor.facts, host.id)
            # The cluster cannot know that an absent node was restored from a backup, so its word may be wrong
            # then.
            if not shown or shown.lost_shards or self._restored:
                self._excuse(fatal)
        self.losses.lose([host.id])
        self._note_lost_bytes([host])
        cluster.new_term(cluster.without(host), (host.id,))

    def force_start(self, host: Host) -> None:
        """Forces a start from the longest log of some nodes, or from a log that has lost its end."""
        cluster, log = self._cluster, self._env.log
        shortened = self._harm == "fatal" and host.stored_term > 1 and self._random.random() < 0.5
        gathered = [host] if shortened else self._some(0.5, host)
        fork = max(each.stored_term for each in gathered)
        if shortened:
            fork = self._random.randint(max(fork - 3, 1), fork - 1)
        if not self._lose([each for each in self._env.hosts.values() if each not in gathered], "left out"):
            return
        if fork < len(log) and not self._fork(fork, gathered):
            return
        for each in gathered:
            each.crash()
            each.stored_term, each.served_term = min(each.stored_term, fork), min(each.served_term, fork)
            each.lost_term = min(each.lost_term, fork)
        if shortened:
            self._excuse(range(self._env.shards))
            self.losses.lose([host.id])
        cluster.new_term(gathered, forced=True)

    def _fork(self, fork: int, gathered: list[Host]) -> bool:
        """Gives up the terms after this one. Whoever else has served them never comes back."""
        cluster, log = self._cluster, self._env.log
        if (
            self._harm in ("none", "damage")
            or not fork
            or log[fork - 1].forced_starts != cluster.forced_starts
        ):
            return False
        diverged = [each for each in cluster.hosts if each.stored_term > fork and each not in gathered]
        cluster.finish_operations()
        if not self._lose(diverged):
            return False
        for each in diverged:
            self._replace(each)
        cluster.clients.abandon({term.fence for term in log[fork:]})
        self._backups = {host: old for host, old in self._backups.items() if old.stored_term <= fork}
        del log[fork:], self._env.epochs[fork:]
        self.losses.fork(fork)
        return True

    def heal(self) -> None:
        """Ends all faults, brings every host back, and gives up the nodes that cannot be waited for."""
        cluster, env = self._cluster, self._env
        env.trouble, env.cut_off = 0, set()
        anew = not all(host.joined for host in cluster.hosts)
        for host in cluster.hosts:
            host.disk.space.full = host.disk.fails_next_sync = False
            if len({each.zone or each.id for each in cluster.hosts if each.weight}) < cluster.copies:
                host.zone, host.weight, anew = "", host.weight or 1, True
        # Without a new term, the old one's retries have to do the healing.
        if anew or cluster.members != cluster.hosts:
            cluster.new_term(cluster.hosts)
        self._world.run(1.6)
        cluster.finish_operations()
        for _ in range(100):
            stats = cluster.health()
            if stats and stats.waits_for:
                self._stop_waiting(env.hosts[min(stats.waits_for)])
            elif stats and not stats.counts.get("recovering") and not placement_error(cluster):
                return self._check_health_is_ok()
            for key in filter(self._may_lack_bytes, without_bytes(cluster)):
                cluster.clients.write(key)
                cluster.finish_operations()
            self._world.run(0.5)
        raise Violation(placement_error(cluster) or f"the store does not heal: {stats}")

    def _check_health_is_ok(self) -> None:
        monitor, hosts = self._env.monitor, self._cluster.hosts
        if not monitor.wait(5, lambda facts: assess(facts).health is Health.OK):
            raise Violation(f"the store has healed, but health says {monitor.assessment.troubles}")
        if stuck := [host.id for host in hosts if not host.weight and not _is_drained(monitor.facts, host)]:
            raise Violation(f"the drain of {stuck} does not end")

    def _may_lack_bytes(self, key: str) -> bool:
        """A write that failed may have replaced the good copies, and left only a damaged one."""
        writes = (each for each in self._cluster.clients.history if each.key == key and each.kind != "get")
        failed = any(each.outcome == "unknown" for each in writes)
        return (self.damaged and failed) or key in self._bytes_lost or bool(self.losses.excused(key))

    def _stop_waiting(self, host: Host) -> None:
        if host in self._cluster.hosts and not self.losses.fatal([host.id]):
            raise Violation(f"a shard waits for {host.id}, though it is here and no set is lost")
        self.give_up(host)
        self._cluster.new_term(self._cluster.hosts)
