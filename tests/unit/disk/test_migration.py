"""A directory of format 1 becomes one of format 2 with its first write, wherever that is interrupted."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from sheepgroup.disk import directory
from sheepgroup.group.log import mark_served
from tests.functional.checks import files_in

FORMAT_1 = Path(__file__).parents[2] / "functional" / "stored" / "format-1"


def contents(folder):
    log = directory.read_log(folder)
    return directory.read_identity(folder), list(log.entries()), log.served_term


def format_of(folder):
    return (folder / directory.IDENTITY_FILE).read_bytes()[12]


def write(folder):
    with directory.open_node(folder, None) as (_, log):
        log.commit(log.store(mark_served(log, log.last_term)))


def test_opening_changes_nothing(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "node")
    with directory.open_node(folder, None):
        assert files_in(folder) == files_in(FORMAT_1)


def interrupt_at(patch, step):
    steps = itertools.count()

    def interruptible(call):
        def counted(*arguments):
            if next(steps) >= step:
                raise KeyboardInterrupt
            return call(*arguments)

        return counted

    for name in ("pwrite", "fsync", "fdatasync", "replace"):
        patch.setattr(os, name, interruptible(getattr(os, name)))


def test_an_interrupted_migration_loses_nothing_and_is_finished_by_the_next_start(tmp_path):
    formats = set()
    for step in itertools.count():
        folder, finished = shutil.copytree(FORMAT_1, tmp_path / str(step)), True
        with pytest.MonkeyPatch.context() as patch:
            interrupt_at(patch, step)
            try:
                write(folder)
            except KeyboardInterrupt:
                finished = False
        assert contents(folder) == contents(FORMAT_1)
        formats.add((format_of(folder), (folder / directory.TAIL_FILE).exists()))

        write(folder)
        log = folder / directory.LOG_FILE
        log.write_bytes(log.read_bytes()[:-100])
        assert (format_of(folder), contents(folder)) == (2, contents(FORMAT_1))
        if finished:
            break
    assert formats == {(1, False), (2, False), (2, True)}
