"""Where a package's releases come from: its one index, the target's wheelhouse, and a vendor's flavours."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from packaging.version import Version

from gpulock.hardware import cuda as toolkits
from gpulock.hardware.tables import at_least, numbers
from gpulock.index.model import IndexFile, Listing
from gpulock.lazy import Mapped
from gpulock.lockfile.model import WHEELHOUSE
from gpulock.manifest.model import DEFAULT_INDEX
from gpulock.native import supply
from gpulock.recipes.labels import cuda_in, names_cpu, names_rocm
from gpulock.recipes.recipe import Vendor
from gpulock.solve.problem import Catalog, Problem
from gpulock.solve.releases import Judge, Release, origin_of


class Shelves:
    """Each list is made once, and has the best release first."""

    def __init__(self, problem: Problem, catalog: Catalog) -> None:
        self.problem = problem
        self.catalog = catalog
        self.judge = Judge(problem)
        self._releases: dict[tuple[str, str], Sequence[Release]] = {}
        self._merged: dict[tuple[tuple[str, ...], bool], Sequence[Release]] = {}

    def releases(self, names: tuple[str, ...], with_vendor: bool = False) -> Sequence[Release]:
        if (names, with_vendor) not in self._merged:
            for name in names[1:]:
                self.catalog.in_background(partial(self._ordinary, name))
            shelves = [self._ordinary(name) for name in names]
            shelves += [self._from_vendor(name) for name in names] if with_vendor else []
            self._merged[names, with_vendor] = self._in_order([shelf for shelf in shelves if shelf])
        return self._merged[names, with_vendor]

    def _in_order(self, shelves: list[Sequence[Release]]) -> Sequence[Release]:
        if len(shelves) == 1 and isinstance(shelves[0], Mapped):
            return shelves[0]  # most of its releases are then never made
        found = [release for shelf in shelves for release in shelf]
        in_order = len({(each.name, each.index, each.version.local) for each in found}) == 1
        return found if in_order else sorted(found, key=self._preference, reverse=True)

    def direct(self, name: str, url: str) -> Release:
        if (name, url) not in self._releases:
            self._releases.setdefault((name, url), self.judge.releases([self.catalog.direct_file(name, url)], "other"))
        return self._releases[name, url][0]

    def vendor(self, name: str) -> Vendor | None:
        problem = self.problem
        allowed = problem.manifest.vendor_indexes and problem.machine.system != "macos"
        return problem.book.vendor(name) if allowed and problem.settings(name).index is None else None

    def has_asked_vendor(self, name: str) -> bool:
        vendor = self.vendor(name)
        family = self.problem.book.family(name)
        names = family.members if family else (name,)
        return vendor is not None and any((each, vendor.name) in self._releases for each in names)

    def _ordinary(self, name: str) -> Sequence[Release]:
        """A list, unless the versions alone settle their order."""
        if (name, "") not in self._releases:
            index = self.problem.settings(name).index or DEFAULT_INDEX
            listing, folders = Listing.of(self.catalog.files(index, name)), self.problem.machine.wheelhouse
            releases = self.judge.releases(listing, origin_of(index))
            local = self.catalog.wheelhouse_files(folders, name) if folders and index == DEFAULT_INDEX else ()
            if (from_folders := self.judge.releases(local, "other")) or listing.has_labels:
                releases = [*releases, *from_folders]
            self._releases.setdefault((name, ""), releases)
        return self._releases[name, ""]

    def _from_vendor(self, name: str) -> Sequence[Release]:
        if (vendor := self.vendor(name)) is None:
            return []
        if (name, vendor.name) not in self._releases:
            flavours = [each for each in vendor.flavours if self._may_fit(each, name)] if vendor.flavours else [""]
            files = self._within_cutoff(name, self.catalog.vendor_files(vendor, flavours, name))
            releases: list[Release] = []
            for flavour in flavours:
                own = (file for file in files if file.index == vendor.index_name(flavour) and _is_of(flavour, file))
                releases += self.judge.releases(own, "vendor", flavour)
            self._releases.setdefault((name, vendor.name), releases)
        return self._releases[name, vendor.name]

    def _may_fit(self, flavour: str, name: str) -> bool:
        """Each flavour costs a request, so those that can't run on this machine are not asked for."""
        machine, backend = self.problem.machine, self.problem.backend_of(self.problem.book.key(name))
        if f"+{flavour}" in "".join(str(root.requirement.specifier) for root in self.problem.roots):
            return True
        if not (cuda := cuda_in(flavour)):
            return backend == ("rocm" if names_rocm(flavour) else "cpu")
        driver = machine.driver_version
        driver_fits = not driver or at_least(driver, toolkits.lowest_driver(cuda, machine.system))
        return backend == "cuda" and driver_fits and supply.serves_gpus(cuda, machine)

    def _within_cutoff(self, name: str, files: Sequence[IndexFile]) -> Sequence[IndexFile]:
        """A vendor's upload times are not release dates, so `exclude-newer` goes by the default index's versions."""
        known = [release.version for release in self._ordinary(name)]
        if not (self.problem.manifest.exclude_newer and known and self.problem.book.about(name)):
            return files
        return [file for file in files if Version(file.version.public) <= max(known)]

    def _preference(self, release: Release) -> tuple[object, ...]:
        """Local labels sort as text (cu92 above cu118), so they never decide between flavours."""
        version, problem = release.version, self.problem
        is_cpu_target = problem.backend_of(problem.book.key(release.name)) == "cpu"
        cuda = cuda_in(release.flavour) or cuda_in(version.local or "") or cuda_in(release.name)
        return (
            Version(version.public) if version.local else version,
            release.index == WHEELHOUSE,
            is_cpu_target and names_cpu(release.flavour or version.local or ""),
            release.origin != "vendor",
            release.name == problem.book.key(release.name),
            bool(cuda) and supply.own_runtime_fits(cuda, problem.machine),
            cuda,
            numbers(release.flavour),
            version,
        )


def _is_of(flavour: str, file: IndexFile) -> bool:
    """A flavour's page also lists files of other flavours, and files that belong to none."""
    label = file.version.local or ""
    names_a_flavour = cuda_in(label) or names_rocm(label) or names_cpu(label)
    return not flavour or label == flavour or not names_a_flavour
