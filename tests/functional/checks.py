"""What several of these tests look at, and do."""

import shutil


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def exits_with(cluster, number, status):
    """Starts a node that must end by itself, and returns what it said."""
    assert cluster.launch(number).wait_exit(number) == status
    return cluster[number].log(latest_run=True)


def one_sentence(result):
    """The error of a command, which must be all that it printed."""
    assert not result.stdout
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def back_up(cluster, number):
    return shutil.copytree(cluster[number].dir, cluster.folder / f"backup-{number}")


def restore(cluster, number):
    shutil.rmtree(cluster[number].dir)
    shutil.copytree(cluster.folder / f"backup-{number}", cluster[number].dir)
