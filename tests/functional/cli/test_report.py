"""The HTML report, as Chromium lays it out."""

import html
import json
import re
import subprocess
from itertools import pairwise

import pytest

from sheepgroup.testing import needs
from tests.functional.cli.histories import Story, forked, hundred

# The report allows no script, so this one measures it from a page around it.
MEASURE = """
onload = () => {
    const page = frames[0].document, all = (within, selector) => [...within.querySelectorAll(selector)];
    const box = element => ({...element.getBoundingClientRect().toJSON(), text: element.textContent,
        kind: element.className, clipped: element.scrollWidth > element.clientWidth});
    document.body.textContent = JSON.stringify({
        text: page.body.innerText,
        tags: all(page, "*").map(element => element.localName),
        overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
        charts: all(page, ".chart").map(chart => Object.fromEntries(
            ["lane", "heading", "member", "mark"].map(name => [name, all(chart, "." + name).map(box)]))),
    });
};
"""
WIDTH = 1280
OFFLINE = ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture
def lay_out(idle, tmp_path):
    needs.program("chromium")

    def measure(folders, *args):
        report, frame = tmp_path / "report.html", tmp_path / "frame.html"
        idle.run("epoch", "report", report, *args, "--dir", *folders.values())
        page = html.escape(report.read_text())
        frame.write_text(
            f'<!doctype html><meta charset="utf-8"><script>{MEASURE}</script>'
            f'<iframe width="{WIDTH}" height="900" style="border:0" srcdoc="{page}"></iframe>'
        )
        browser = [
            "chromium",
            "--headless",
            "--no-sandbox",
            f"--user-data-dir={tmp_path / 'profile'}",
            *OFFLINE,
        ]
        # It writes to the home folder despite --user-data-dir.
        env = {"PATH": idle.env["PATH"], "HOME": str(tmp_path)}
        dom = subprocess.run(
            [*browser, "--dump-dom", frame.as_uri()], env=env, capture_output=True, text=True, check=True
        )
        return json.loads(html.unescape(re.search("<body>(.*)</body>", dom.stdout, re.DOTALL)[1]))

    return measure


def drawn_at(chart, kind, lane, heading):
    x, y = heading["x"] + heading["width"] / 2, lane["y"] + lane["height"] / 2
    return [box for box in chart[kind] if box["left"] < x < box["right"] and box["top"] < y < box["bottom"]]


def picture(chart):
    """For each lane, a # under each column in which a bar is drawn."""
    return {
        lane["text"]: "".join("#" if drawn_at(chart, "member", lane, h) else "." for h in chart["heading"])
        for lane in chart["lane"]
    }


def test_a_fork_is_drawn_as_two_histories_that_line_up(lay_out, tmp_path):
    page = lay_out(forked(tmp_path))
    forced, other = page["charts"]
    assert picture(forced) == {"n0": "####.#..", "n1": "#.####..", "n2": "########"}
    assert picture(other) == {"n0": "####.###", "n1": "#.######", "n2": "######.."}
    [mark] = drawn_at(other, "mark", other["lane"][1], other["heading"][1])
    assert "silent for 3.0 s" in mark["text"]
    assert "restart" in other["heading"][3]["text"] and "fork, forced start" in forced["heading"][6]["text"]
    assert "fork" in other["heading"][6]["kind"] and other["heading"][6]["x"] == forced["heading"][6]["x"]
    assert "fork after epoch 5" in page["text"] and "forced start by root@admin" in page["text"]


def test_a_hundred_nodes_are_legible_and_the_latest_epoch_is_in_view(lay_out, tmp_path):
    page = lay_out(hundred(tmp_path), "--last", 60)
    [chart] = page["charts"]
    lanes, headings = chart["lane"], chart["heading"]
    assert (len(lanes), len(headings)) == (100, 60) and "4 earlier records" in page["text"]
    assert all(lane["height"] >= 14 and not lane["clipped"] and 0 <= lane["x"] < 100 for lane in lanes)
    assert all(upper["bottom"] <= lower["top"] for upper, lower in pairwise(lanes))
    assert all(left["right"] <= right["left"] for left, right in pairwise(headings))
    assert lanes[0]["right"] < headings[-1]["left"] < headings[-1]["right"] <= WIDTH and not page["overflows"]
    absent = [name for name, row in picture(chart).items() if row.endswith(".")]
    assert absent == ["rack2-n1", "rack2-n2", "rack2-n3", "rack2-n4"]


def test_names_stay_text_and_the_page_needs_nothing_else(lay_out, tmp_path):
    hostile = ['"><img src=x onerror=alert(1)>', "</style><script>x</script>", "&amp;'", "w" * 255]
    page = lay_out(Story(tmp_path, hostile).leave(*hostile[:2]).force(hostile[2]).write())
    assert sorted(lane["text"] for lane in page["charts"][0]["lane"]) == sorted(hostile)
    assert not {"img", "script", "link", "iframe"} & set(page["tags"]) and not page["overflows"]
    assert not re.search(r"https?:|url\(|@import", (tmp_path / "report.html").read_text())
