"""An incarnation before its first view: it finds the best group and asks to join, or starts a new one."""

from collections.abc import Callable

from sheepgroup_drivers.knet.effects import Output
from sheepgroup_drivers.knet.messages import (
    ConfigRequest,
    GroupInfo,
    JoinRequest,
    Member,
    PeerId,
    Standing,
    ViewConfig,
)
from sheepgroup_drivers.knet.peer_table import PeerTable
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER, Timing


class Discovery:
    def __init__(
        self,
        now: float,
        me: Member,
        merging_peers: tuple[PeerId, ...],
        timing: Timing,
        peer_table: PeerTable,
        output: Output,
        send_hello: Callable[[float, list[PeerId]], None],
    ) -> None:
        self._me = me
        self._merging_peers = merging_peers
        self._timing = timing
        self._peer_table = peer_table
        self._output = output
        self._send_hello = send_hello
        self._began_at = now
        self._request: JoinRequest | None = None
        """An incarnation asks only one group. If it asked two, both might make it a member."""
        self._last_steps: dict[str, tuple[object, float]] = {}
        self._unreached: list[Member] = []
        self._deferral: tuple[str, float] = "", LONG_AGO
        self.config: ViewConfig | None = None
        self.requested_at = NEVER
        self.ended: str | None = None

    def on_config(self, now: float, config: ViewConfig) -> None:
        known = self.config
        if known is None or known.group != config.group or known.view < config.view:
            self.config = config
            for member in config.members:
                self._peer_table.add(now, member.peer, member.name, member.addresses)

    def on_join_deferred(self, now: float, reason: str) -> None:
        self._deferral = reason, now

    def discount_pause(self, now: float, paused_s: float) -> None:
        """Extends the waits by a pause of this process, since replies may be lying unread in its socket."""
        self._began_at += paused_s
        for known in self._peer_table.known.values():
            known.hello_at = min(now, known.hello_at + paused_s)
            known.wanted_at = now

    def advance(self, now: float) -> ViewConfig | None:
        """Takes the next step towards joining. Returns a new group's first view, if it starts one."""
        group_infos = {
            peer: group_info
            for peer, group_info in self._peer_table.group_infos(now).items()
            if group_info.open
        }
        introducer = max(
            group_infos, key=lambda peer: (group_infos[peer].precedence, group_infos[peer].view), default=None
        )
        if self._request and (introducer is None or group_infos[introducer].group != self._request.group):
            self.ended = (
                "The group that this node had asked to join has stalled or ended, or met a larger one."
            )
        elif introducer is not None:
            ours = [peer for peer in group_infos if group_infos[peer].group == group_infos[introducer].group]
            introducer = max(ours, key=lambda peer: group_infos[peer].view)
            self._try_to_join(now, introducer, group_infos[introducer])
        elif self._may_bootstrap(now):
            return ViewConfig(self._me.incarnation, 1, (self._me,), 1, (), 0, Standing())
        return None

    def _try_to_join(self, now: float, introducer: PeerId, group_info: GroupInfo) -> None:
        config = self.config
        if config is None or config.group != group_info.group or config.view < group_info.view:
            if self._due(now, "ask", (group_info.group, group_info.view), self._peer_table.hello_interval_s):
                self._output.send(introducer, ConfigRequest())
            return
        # Ask only once every member answers. A joiner that some member cannot reach would hold up the whole
        # group until it was dropped again.
        known, fresh = self._peer_table.known, self._peer_table.fresh_since(now)
        self._unreached = [
            member
            for member in config.members
            if member.peer not in known or known[member.peer].answered_at < fresh
        ]
        if self._unreached:
            if self._due(now, "greet", config.view, self._peer_table.hello_interval_s / 2):
                self._send_hello(now, [member.peer for member in self._unreached if member.peer in known])
        elif self._due(now, "apply", config.view, self._peer_table.hello_interval_s):
            self._request = self._request or JoinRequest(
                config.group, config.view, self._me, self._merging_peers
            )
            self.requested_at = min(self.requested_at, now)
            self._output.send(config.members[0].peer, self._request)

    def _due(self, now: float, step: str, about: object, interval_s: float) -> bool:
        """Whether to take a step now: at once if `about` has changed, otherwise once per interval."""
        last = self._last_steps.get(step)
        if last and last[0] == about and now < last[1] + interval_s:
            return False
        self._last_steps[step] = about, now
        return True

    def _may_bootstrap(self, now: float) -> bool:
        """Whether to start a new group now.

        It waits briefly for peers that have not answered, and for those with a lower incarnation that are
        also looking. Otherwise nodes that start together would each start a group, and have to merge.
        """
        self._unreached = []
        if now < self._began_at + self._timing.discovery_s:
            return False
        return now >= self._began_at + self._timing.straggler_wait_s or not any(
            known.hello.group_info is None and b"" < (known.hello.incarnation or b"") < self._me.incarnation
            if known.hello
            else not known.port_refused
            for known in self._peer_table.known.values()
        )

    def trouble(self, now: float) -> str:
        if self._unreached:
            names = ", ".join(sorted(member.name for member in self._unreached))
            return f"This node has found a group, and joins once it reaches every member: not yet {names}."
        if self._deferral[1] >= self._peer_table.fresh_since(now):
            return self._deferral[0]
        return (
            "This node has asked to join a group." if self._request else "This node is looking for a group."
        )
