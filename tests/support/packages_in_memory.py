"""A Catalog of the generated packages and wheels, with no files, server or second process."""

from functools import cache

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from provisioner.errors import Unreachable
from provisioner.resolve.catalog import NoSuchChannel, Solved, Unsolvable, channel_url
from provisioner.resolve.specs import parse_spec
from provisioner.rules.packages import Package
from provisioner.sources.index import File, default_index, pytorch_index
from tests.support import packages
from tests.support.packages_wheels import all_wheels

_CHANNELS = {"conda-forge": packages.conda_forge, packages.LABEL: packages.label, "pytorch": packages.pytorch}
_spec = cache(parse_spec)


class MemoryIndex:
    def __init__(self):
        self.read = set()
        self.down = False
        self.served = all_wheels()
        self._requirements = {}

    def wheels(self, project, index=""):
        path = "simple" if index == default_index() else "whl" + index.removeprefix(pytorch_index())
        self.read.add(path.split("/")[0])
        if self.down:
            raise Unreachable("cannot read the index")
        files = []
        for wheel in self.served.get(path, ()):
            if wheel.name == project:
                _, release, _, tags = parse_wheel_filename(wheel.filename)
                self._requirements[wheel.filename] = wheel.requires
                if not (wheel.yanked or release.is_prerelease):
                    files.append(File(release=release, tags=tags, url=wheel.filename))
        return files

    def index_of(self, project):
        return default_index()

    def is_default(self):
        return True

    def size(self, url):
        return 1_000_000

    def requirements(self, wheel):
        return list(map(cache(Requirement), self._requirements[wheel.url]))


class MemoryCatalog:
    offline = False

    def __init__(self):
        self.index = MemoryIndex()
        self.read = set()
        self.refusing = set()
        self._more = []
        self._records = {}
        self._solves = {}

    def publish(self, *records):
        """On conda-forge, for linux-64. Call it before anything is read."""
        self._more += records

    def packages(self, channel, platform, name):
        return [package for package, _ in self._channel(channel, platform).get(name, ())]

    def solve(self, channels, platform, specs, limits, cuda):
        def builds(name):
            """Priority is strict: the first channel that has a name hides the others."""
            return next(filter(None, (self._channel(channel, platform).get(name) for channel in channels)), [])

        key = (tuple(channels), platform, frozenset(specs), frozenset(limits))
        if key not in self._solves:
            self._solves[key] = _backtrack(builds, {}, list(specs), list(limits))
        chosen = self._solves[key]
        return Unsolvable("Cannot solve the request") if chosen is None else Solved(chosen)

    def _channel(self, channel, platform):
        self.read.add(channel.split("/")[0])
        if channel.split("/")[0] in self.refusing:
            raise Unreachable(f"cannot read the channel {channel}", evidence="403 Forbidden")
        if channel not in _CHANNELS and channel != "nvidia":
            raise NoSuchChannel(f"cannot read the channel {channel}")
        if (channel, platform) not in self._records:
            more = self._more if (channel, platform) == ("conda-forge", "linux-64") else []
            by_name = self._records[channel, platform] = {}
            for record in (*_CHANNELS.get(channel, lambda platform: ())(platform), *more):
                url = f"{channel_url(channel)}/{platform}/{record.name}-{record.version}-{record.build}.conda"
                fields = {key: getattr(record, key) for key in ("name", "version", "build", "depends")}
                by_name.setdefault(record.name, []).append((Package(url=url, size=1, **fields), record.constrains))
            for builds in by_name.values():
                builds.sort(key=lambda build: build[0].numbers, reverse=True)
        return self._records[channel, platform]


def _backtrack(builds, chosen, wanted, limits):
    """The newest builds that agree, deciding first the name with the fewest left."""
    by_name = {}
    for spec in (*wanted, *limits):
        by_name.setdefault(spec.name, []).append(spec)
    if not all(_meets(spec, package) for name, package in chosen.items() for spec in by_name[name]):
        return None
    options = {
        name: [build for build in builds(name) if all(_meets(spec, build[0]) for spec in by_name[name])]
        for name in dict.fromkeys(spec.name for spec in wanted)
        if name not in chosen and not name.startswith("__")
    }
    if not options:
        return chosen
    name = min(options, key=lambda name: (len(options[name]) > 1, len(options[name]) > 0, name not in _DECISIVE))
    for package, constrains in options[name]:
        more = [*wanted, *map(_spec, package.depends)], [*limits, *map(_spec, constrains)]
        if (found := _backtrack(builds, chosen | {name: package}, *more)) is not None:
            return found
    return None


_DECISIVE = ("pytorch", "torchvision", "cudnn", "cuda-version")


@cache
def _meets(spec, package):
    return spec.is_met_by(package)
