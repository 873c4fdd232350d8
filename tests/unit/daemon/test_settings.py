import re
from pathlib import Path

import pytest

from sheepgroup.cli.serve import serve
from sheepgroup.daemon.settings import Settings, configure
from sheepgroup.errors import InvalidInput

EXAMPLE = Path("examples/sheepgroup.toml")


@pytest.fixture
def read(tmp_path):
    def read(content, **given):
        file = tmp_path / "node.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return configure(given, file)

    return read


def test_every_flag_has_a_key_in_the_file():
    assert {option.name for option in serve.params} - {"config"} == set(Settings.__struct_fields__)


def test_a_file_saved_on_windows_reads_like_a_clean_one(read):
    text = EXAMPLE.read_text()
    windows = read(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert windows == read(text)
    assert (windows.settings.zone, windows.driver_options.mtu) == ("rack 1", 1400)


def test_a_relative_path_starts_from_the_file(read, tmp_path):
    assert read('dir = "data"').settings.dir == str(tmp_path / "data")


def test_a_flag_for_the_storage_node_overrides_the_files_choice(read):
    settings = read('dir = "d"\nno_store = true', attach=True).settings
    assert (settings.no_store, settings.attach) == (False, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("timout = 3", "did you mean 'timeout'?"),
        ("no-store = true", "did you mean 'no_store'?"),
        ('driver = "knet:127.0.0.1:7000"\n[knet]\nmut = 1400', "did you mean 'mtu'?"),
        ('driver = "knet:127.0.0.1:7000"\n[knet]\nzone = "a"', "move it above the first [table]"),
        ("[knte]\nmtu = 1400", "did you mean 'knet'?"),
        ("[store]\nnonsense = 1", "no setting 'store.nonsense'"),
        ("[zone]\nname = 1", "no table [zone]"),
        ('timeout = "3"', "The setting timeout in"),
        ("timeout = 0", "The setting timeout in"),
        ("timeout = nan", "The setting timeout in"),
        ("weight = -1", "A weight is a number"),
        ('listen = "7000"', "is not HOST:PORT"),
        ('advertise = "127.0.0.1:7000"', "a host without a port"),
        ('advertise = "host:7000"', "a host without a port"),
        ("no_store = true\nattach = true", "exclude each other"),
        ("zone = rack", "not valid TOML"),
        ('zone = "Köln"'.encode("cp1252"), "save it as UTF-8"),
        ("zone = " + "[" * 5000, "not valid TOML"),
        ("weight = " + "9" * 5000, "not valid TOML"),
        ("#" * (2 << 20), "is larger than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        read(content, dir="d")
