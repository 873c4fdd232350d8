"""A page of keys, merged from every primary's shards."""

from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.recovery import LISTING, nearest
from sheepgroup.store.core.tasks import granted
from sheepgroup.store.messages import ListShards, Request, Room, Row, Rows, ScanPrefix
from sheepgroup.store_protocol import shard_of

_LEAST_ROWS = 32


async def list_page(primary: Primary, prefix: str, after: str, limit: int) -> Rows:
    # A node's rows are a sample of all the keys, so its share of the page reaches about as far.
    share = max(limit * primary.layout.copies // len(primary.members), _LEAST_ROWS)
    request = ListShards(prefix, after, min(share, max(limit, _LEAST_ROWS)))
    pages = (await primary.tasks.ask_each(primary.members, request)).values()
    through = nearest(page.through for page in pages)
    rows = [row for page in pages for row in page.rows if through is None or row.key <= through]
    rows.sort(key=lambda row: row.key)
    return Rows(rows[:limit], rows[limit - 1].key if len(rows) > limit else through)


async def list_shards(primary: Primary, request: ListShards) -> Rows:
    for shard in primary.shards.values():
        if not shard.view:
            await primary.view(shard)
    return await primary.tasks.holding(LISTING, lambda: _scan(primary, request))


async def _scan(primary: Primary, request: ListShards) -> Rows:
    views = {number: shard.view for number, shard in primary.shards.items() if shard.view}
    wanted: dict[str, list[int]] = {}
    # A replica that is asked for no rows still confirms the term.
    requests: dict[str, Request[object]] = {}
    for number, view in views.items():
        requests.update(dict.fromkeys(view.replicas, Room()))
        for node in (primary.node,) if view.level else view.sources:
            wanted.setdefault(node, []).append(number)
    for node, numbers in wanted.items():
        requests[node] = ScanPrefix(request.prefix, request.after, request.limit, tuple(numbers))
    answers = granted(await primary.tasks.poll(requests))
    pages: dict[str, Rows] = {node: answers[node] for node in wanted}
    through = nearest(page.through for page in pages.values())
    copies: dict[str, dict[str, Row]] = {}
    for node, page in pages.items():
        for row in page.rows:
            if through is None or row.key <= through:
                copies.setdefault(row.key, {})[node] = row
    rows = []
    for key, its_rows in copies.items():
        newest = views[shard_of(key, primary.layout.shards)].newest({n: r.stamp for n, r in its_rows.items()})
        rows += [row for row in its_rows.values() if row.stamp == newest and not row.deleted][:1]
    return Rows(rows, through)
