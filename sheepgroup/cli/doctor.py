"""`sheepgroup doctor`."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
lazy import asyncio

import click
lazy import msgspec

from sheepgroup.cli.options import Seconds, json_option
from sheepgroup.cli.output import count, say, say_json, say_prose, say_to_stderr
from sheepgroup.cli.serve import serve
lazy from sheepgroup.daemon.settings import Configuration, configure
lazy from sheepgroup.doctor.examine import examine
lazy from sheepgroup.doctor.findings import Finding, Result
lazy from sheepgroup.doctor.judge import judge

_COLORS = {"ok": "green", "problem": "red", "unchecked": "yellow"}


@click.command(params=list(serve.params))
@click.option("--peer", "peers", metavar="HOST:PORT", multiple=True, help="Check this node too. Repeatable.")
@click.option(
    "--stay",
    type=Seconds(),
    default=0,
    help="Before a start, go on answering for this long, for the doctor on other machines.",
)
@json_option
def doctor(config: Path | None, peers: tuple[str, ...], stay: float, as_json: bool, **given: object) -> int:
    """Check a node's key, names, network, clock and disk.

    Give it the settings of `serve`, before or after a start. It changes nothing, and exits 1 on a problem.
    """
    logging.disable(logging.WARNING)  # The node's own checks would log what the findings say.
    return asyncio.run(_run(configure(given, config), peers, stay, as_json))


async def _run(configuration: Configuration, peers: Sequence[str], stay_s: float, as_json: bool) -> int:
    async with examine(configuration, peers) as seen:
        findings = judge(seen)
        totals = Counter(finding.result for finding in findings)
        if as_json:
            say_json(
                {
                    "started": seen.own.started,
                    "fingerprint": next(iter(seen.fingerprints), None),
                    "problems": totals[Result.PROBLEM],
                    "unchecked": totals[Result.UNCHECKED],
                    "findings": msgspec.to_builtins(findings),
                }
            )
        else:
            _show(findings, totals)
        if stay_s and seen.answering and not seen.own.started:
            say_to_stderr(f"Answering at {seen.own.node.address} for {stay_s:g} s. Ctrl-C frees the ports.")
            await asyncio.sleep(stay_s)
    return 1 if totals[Result.PROBLEM] else 0


def _show(findings: Sequence[Finding], totals: Counter[Result]) -> None:
    for finding in findings:
        label = f"{finding.result:9}  {finding.check:9} "
        say_prose(finding.text, label, _COLORS[finding.result])
        if finding.remedy:
            say_prose(finding.remedy, " " * len(label))
    problems = count(totals[Result.PROBLEM], "problem")
    say()
    say(f"{problems}, {totals[Result.UNCHECKED]:,} unchecked, {totals[Result.OK]:,} ok.")
