from sheepgroup_drivers.zookeeper import membership, trimmer
from sheepgroup_drivers.zookeeper.driver import ZooKeeperDriver


class SmallLimitsDriver(ZooKeeperDriver):
    """Three members read packs, as hundreds would, and the queue's counter starts again all the time."""

    def __init__(self, *arguments):
        membership.DIRECT_READERS = 2
        trimmer.SEGMENT_ENTRIES = 10
        super().__init__(*arguments)
