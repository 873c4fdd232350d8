import asyncio
import functools
import math
import multiprocessing
import os
import resource
import shutil
import stat
from concurrent.futures import ProcessPoolExecutor
from threading import Event

import pytest

from sheepgroup.driver import BadDriverSpec, Departure, DriverError, DriverSettings, Evicted, Message, View
from sheepgroup_drivers.local import hint, member
from sheepgroup_drivers.local.driver import LocalDriver

OPEN = []


class Peer:
    def __init__(self, path, keys=(b"key",), timeout_s=60.0, adaptive=False):
        self.events, self.errors = [], []
        settings = DriverSettings(str(path), "n", "127.0.0.1", 1, keys, timeout_s, adaptive=adaptive)
        self.driver = LocalDriver(settings, self.events.extend, self.errors.append)
        OPEN.append(self.driver)

    async def join(self):
        await self.driver.open()
        self.driver.join(os.urandom(16))
        await until(lambda: self.events or self.errors)
        return self

    @property
    def view(self):
        return next(event for event in reversed(self.events) if isinstance(event, View))


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.002)


def on_a_loop(test):
    async def and_close(**fixtures):
        try:
            await test(**fixtures)
        finally:
            while OPEN:
                await OPEN.pop().close()

    return functools.wraps(test)(lambda **fixtures: asyncio.run(and_close(**fixtures)))


def files(path):
    return [each for each in path.rglob("*") if not each.is_dir()]


@pytest.mark.parametrize("keys", [(b"other",), (b"other", b"key")])
@on_a_loop
async def test_a_wrong_key_is_one_clear_error_and_disturbs_nobody(tmp_path, keys):
    inside = await Peer(tmp_path).join()
    before = set(files(tmp_path))
    stranger = await Peer(tmp_path, keys).join()
    assert ["another cluster key" in str(error) for error in stranger.errors] == [True]
    inside.driver.send(b"alone")
    await until(lambda: isinstance(inside.events[-1], Message))
    assert (len(inside.events), stranger.events, set(files(tmp_path))) == (2, [], before)


@pytest.mark.parametrize("existed", [False, True])
@on_a_loop
async def test_all_files_are_private_whatever_the_umask_and_the_folder(tmp_path, existed):
    umask = os.umask(0)
    try:
        if existed:
            (tmp_path / "g").mkdir(0o755)
        (await Peer(tmp_path / "g").join()).driver.remember(b"hint")
        await until((tmp_path / "g/order/hint").exists)
    finally:
        os.umask(umask)
    made = (tmp_path / "g" if existed else tmp_path).rglob("*")
    assert {stat.S_IMODE(each.stat().st_mode) for each in made} == {0o600, 0o700}


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-1], lambda data: bytes(len(data))])
@on_a_loop
async def test_a_garbled_hint_is_no_hint(tmp_path, spoil):
    first, path = await Peer(tmp_path).join(), tmp_path / "order/hint"
    first.driver.remember(b"hint")
    await first.driver.leave()
    path.write_bytes(spoil(path.read_bytes()))
    assert (await Peer(tmp_path).join()).driver.recall() == b""


@on_a_loop
async def test_a_member_that_is_dropped_just_before_it_publishes_leaves_the_later_hint(tmp_path, monkeypatch):
    sleeper, other = [await Peer(tmp_path).join() for _ in range(2)]
    asleep, wake, woken, publish = Event(), Event(), Event(), hint.publish

    def oversleep(*arguments):
        monkeypatch.undo()
        asleep.set()
        wake.wait(120)
        try:
            publish(*arguments)
        finally:
            woken.set()

    monkeypatch.setattr(hint, "publish", oversleep)
    sleeper.driver.remember(b"stale")
    await until(asleep.is_set)
    other.driver.expel(other.view.members[0])
    await until(lambda: other.view.left)
    other.driver.remember(b"later")
    await other.driver.leave()
    wake.set()
    await until(woken.is_set)
    assert (await Peer(tmp_path).join()).driver.recall() == b"later"


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.write_text("mine"), "is a file"),
        (lambda path: (path.mkdir(), path.chmod(0o777)), "Other users may replace"),
        (lambda path: (path.mkdir(0o700), (path / "order").symlink_to(path.parent)), "not private"),
        (lambda path: path.symlink_to(path / "loop"), "cannot use"),
    ],
)
@on_a_loop
async def test_an_unfit_path_is_refused(tmp_path, spoil, complaint):
    spoil(tmp_path / "g")
    with pytest.raises(DriverError, match=complaint):
        await Peer(tmp_path / "g").driver.open()


def test_a_malformed_path_is_refused_without_io():
    with pytest.raises(BadDriverSpec, match="needs a folder"):
        Peer("a\0b")


@pytest.mark.parametrize(
    "after_reboot",
    [
        lambda data: data,
        lambda data: b"",
        lambda data: data[:-10],
        lambda data: bytes(len(data)),
        lambda data: data[:-64] + b"\xff" * 64,
    ],
    ids=["whole", "empty", "cut", "zeroed", "garbled"],
)
@on_a_loop
async def test_what_a_dead_group_left_is_reused_even_with_another_key(tmp_path, after_reboot):
    for peer in [await Peer(tmp_path, (b"old",)).join() for _ in range(2)]:
        await peer.driver.close()
    stale = set(files(tmp_path / "members"))
    for path in filter(lambda path: path.is_file(), files(tmp_path)):
        path.write_bytes(after_reboot(path.read_bytes()))
    peer = await Peer(tmp_path, timeout_s=0.4).join()
    assert len(peer.view.members) == 1
    assert (peer.view.joined, peer.view.left) == (peer.view.members, {})
    await until(lambda: stale.isdisjoint(files(tmp_path)))


@on_a_loop
async def test_a_live_group_of_another_version_is_not_taken_over(tmp_path):
    await Peer(tmp_path).join()
    with (tmp_path / "order/1.segment").open("r+b") as segment:
        segment.write(b"sheepgroup local 2")
    assert "another version" in str((await Peer(tmp_path).join()).errors)


@on_a_loop
async def test_members_whose_folder_is_removed_are_evicted_and_can_meet_again(tmp_path):
    peers = [await Peer(tmp_path / "g", timeout_s=2.0).join() for _ in range(2)]
    shutil.rmtree(tmp_path / "g")
    await until(lambda: all(isinstance(peer.events[-1], Evicted) for peer in peers))
    for peer in peers:
        peer.driver.join(os.urandom(16))
    await until(
        lambda: all(peer.events[-1] == peers[0].view and len(peer.view.members) == 2 for peer in peers)
    )


@on_a_loop
async def test_comings_and_goings_leave_no_files_and_no_descriptors(tmp_path):
    host = await Peer(tmp_path, timeout_s=0.8).join()
    before = len(files(tmp_path)), len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        guest = await Peer(tmp_path).join()
        for _ in range(500):
            guest.driver.send(b"each a batch")
            await asyncio.sleep(0)
        await guest.driver.leave()
    await until(lambda: (len(files(tmp_path)), len(os.listdir("/proc/self/fd"))) <= before)
    assert sum(isinstance(event, Message) for event in host.events) == 5000
    await host.driver.leave()
    assert not files(tmp_path / "members")


@on_a_loop
async def test_nothing_depends_on_polling(tmp_path, monkeypatch):
    monkeypatch.setattr(member, "LONGEST_TICK_S", 1e6)
    first, second = [await Peer(tmp_path, timeout_s=1e6).join() for _ in range(2)]
    for _ in range(100):
        await first.driver.drain()
        first.driver.send(bytes(100_000))
    await until(lambda: len(second.events) == 101)
    await first.driver.close()
    await until(lambda: second.view.left)


@on_a_loop
async def test_a_full_group_turns_the_next_joiner_away(tmp_path, monkeypatch):
    monkeypatch.setattr(member, "MAX_MEMBERS", 2)
    peers = [await Peer(tmp_path).join() for _ in range(3)]
    assert [len(peer.errors) for peer in peers] == [0, 0, 1]
    assert "2 nodes at most" in str(peers[2].errors[0])


@on_a_loop
async def test_deaths_at_one_moment_make_one_view(tmp_path):
    survivor, *others = [await Peer(tmp_path).join() for _ in range(6)]
    await until(lambda: len(survivor.view.members) == 6)
    for peer in others:
        await peer.driver.close()
    await until(lambda: survivor.view.left)
    assert len(survivor.view.left) == 5


@pytest.mark.parametrize(("adaptive", "next_timeout_s"), [(True, 0.2), (False, 0.1)])
@on_a_loop
async def test_a_false_alarm_lengthens_only_an_adaptive_timeout(tmp_path, adaptive, next_timeout_s):
    judge = await Peer(tmp_path).join()
    victim = await Peer(tmp_path, timeout_s=0.1, adaptive=adaptive).join()
    assert victim.driver.lease_until() == victim.driver.confirmed_at() + 0.1
    victim.driver._member._timer.cancel()  # As if it were paused.
    await until(lambda: judge.view.left)
    victim.driver.send(b"awake again")
    await until(lambda: isinstance(victim.events[-1], Evicted))
    assert list(judge.view.left.values()) == [Departure.SILENT]
    assert victim.driver.confirmed_at() == -math.inf
    assert victim.driver.timeout_s == next_timeout_s
    assert victim.driver.lease_s == (3.0 if adaptive else 0.1)


@on_a_loop
async def test_the_others_see_an_adaptive_timeout_grow_and_shrink_with_the_group(tmp_path):
    first = await Peer(tmp_path, timeout_s=1.4, adaptive=True).join()
    others = [await Peer(tmp_path).join() for _ in range(16)]
    ring = others[0].driver._member._peers.ring_of(first.view.members[0])
    await until(lambda: ring.timeout_s == first.driver.timeout_s == 2.8)
    await others[-1].driver.leave()
    await until(lambda: ring.timeout_s == first.driver.timeout_s == 1.4)


def sixteen_of_128(path):
    """The orders in which sixteen members hear one message of each of 128."""

    def senders(peer):
        return tuple(event.sender for event in peer.events if isinstance(event, Message))

    async def take_part():
        peers = await asyncio.gather(*(Peer(path, timeout_s=600.0).join() for _ in range(16)))
        await until(lambda: all(len(peer.view.members) == 128 for peer in peers))
        for peer in peers:
            peer.driver.send(b"here")
        await until(lambda: all(len(senders(peer)) == 128 for peer in peers))
        for peer in peers:
            await peer.driver.leave()
        return set(map(senders, peers))

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return asyncio.run(take_part())


def test_128_members_share_one_order(tmp_path):
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        orders = set().union(*pool.map(sixteen_of_128, [tmp_path / "g"] * 8))
    shutil.rmtree(tmp_path / "g")
    assert [len(set(order)) for order in orders] == [128]
