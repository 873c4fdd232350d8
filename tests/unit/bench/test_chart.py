from xml.etree import ElementTree

from bench.chart import as_svg
from bench.report import Figure


def test_the_chart_sets_ours_against_the_best_peer_to_scale():
    def figure(subject, ms, peer):
        return Figure("failover", "SIGKILL to a new membership", subject, (ms,), "ms", peer=peer)

    svg = ElementTree.fromstring(
        as_svg([figure("local", 10, False), figure("slow", 3000, True), figure("<quick>", 40, True)])
    )
    texts = [text.text for text in svg.findall("{*}text")]
    assert texts[-4:] == ["Sheepgroup, local", "10 ms", "<quick>", "40 ms"]
    ours, theirs = (int(bar.get("width")) for bar in svg.findall("{*}rect[@x]"))
    assert theirs == 4 * ours
