"""A page of keys, merged from every primary's shards."""

from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.recovery import LISTING, nearest
from sheepgroup.store.core.tasks import raise_if_refused
from sheepgroup.store.messages import CheckSpace, ListShards, Request, Row, Rows, ScanPrefix
from sheepgroup.store_protocol import shard_of

_LEAST_ROWS = 32


async def list_page(primary: Primary, prefix: str, after: str, limit: int) -> Rows:
    # Keys are spread evenly, so each node is asked only for about its share of the page.
    share = max(limit * primary.layout.copies // len(primary.members), _LEAST_ROWS)
    request = ListShards(prefix, after, min(share, max(limit, _LEAST_ROWS)))
    pages = (await primary.tasks.ask_each(primary.members, request)).values()
    through = nearest(page.through for page in pages)
    rows = [row for page in pages for row in page.rows if through is None or row.key <= through]
    rows.sort(key=lambda row: row.key)
    return Rows(rows[:limit], rows[limit - 1].key if len(rows) > limit else through)


async def list_shards(primary: Primary, request: ListShards) -> Rows:
    for shard in primary.shards.values():
        if not shard.plan:
            await primary.plan(shard)
    return await primary.tasks.with_lock(LISTING, lambda: _scan(primary, request))


async def _scan(primary: Primary, request: ListShards) -> Rows:
    plans = {number: shard.plan for number, shard in primary.shards.items() if shard.plan}
    wanted: dict[str, list[int]] = {}
    # Every replica is asked something, since only its answer proves that no later term has begun.
    requests: dict[str, Request[object]] = {}
    for number, plan in plans.items():
        requests.update(dict.fromkeys(plan.replicas, CheckSpace()))
        for node in (primary.node,) if plan.in_sync else plan.sources:
            wanted.setdefault(node, []).append(number)
    for node, numbers in wanted.items():
        requests[node] = ScanPrefix(request.prefix, request.after, request.limit, tuple(numbers))
    answers = raise_if_refused(await primary.tasks.poll(requests))
    pages: dict[str, Rows] = {node: answers[node] for node in wanted}
    through = nearest(page.through for page in pages.values())
    copies: dict[str, dict[str, Row]] = {}
    for node, page in pages.items():
        for row in page.rows:
            if through is None or row.key <= through:
                copies.setdefault(row.key, {})[node] = row
    rows = []
    for key, its_rows in copies.items():
        newest = plans[shard_of(key, primary.layout.shards)].newest({n: r.stamp for n, r in its_rows.items()})
        rows += [row for row in its_rows.values() if row.stamp == newest and not row.deleted][:1]
    return Rows(rows, through)
